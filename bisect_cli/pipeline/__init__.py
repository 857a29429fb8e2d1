"""Record, choose rows, replay, judge, explain, confirm."""
