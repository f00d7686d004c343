"""Decide what to change, from the numbers that `analysis` gives. `report` has the words.

A kind of advice is a small dataclass, the rule that yields it, and its wording:

    costs.py      what a recommended step costs        report/recommendations.py
    doubts.py     reasons to doubt the figures         report/doubts.py
    findings.py   checks of the machine and the data   report/findings.py
    remedies.py   ways to lose less to the network     report/remedies.py

To add one, write the dataclass and its rule, list the rule in that module's table, and add a
`case` to the `describe` function of the file on the right. A test asks for an example of each kind.
"""
