"""The smallest checkpoint that still has a fault. Not named `shrink`, which is the command.

`layers`, `experts`, `vocabulary`, `width` and `random_weights` each make one checkpoint out of another, from the
words that configs use and the shapes of the tensors. They know no model, so they may guess wrong. That is safe,
because `course` keeps two rules. A candidate counts only if it ran on both sides' real engines. And its first fault
must be in the same kind of module, on the same side, for the same cause.
"""
