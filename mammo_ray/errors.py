"""The failures that reach a user as one message, without a traceback."""


class UserError(Exception):
    """A mistake that the user can mend. The message gives the value, the rule and the remedy. Exit 2."""


class IncompleteRunError(Exception):
    """Some work did not finish. What did is kept, and the same command continues. Exit 1."""
