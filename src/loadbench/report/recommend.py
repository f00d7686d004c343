from loadbench.report.recommendations import Recommendation as Recommendation  # MOVED
