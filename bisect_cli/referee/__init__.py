"""Who recomputes a side's operations, and the walk that hands the results to the judge."""
