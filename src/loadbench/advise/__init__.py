"""Decide what the user should change. The words for it are in `report`."""
