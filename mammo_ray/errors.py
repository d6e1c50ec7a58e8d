"""The failures that reach a user as one message, without a traceback."""


class UserError(Exception):
    """A mistake that the user can mend. The message gives the value, the rule and the remedy.

    The command line prints it and exits with status 2.

    Example:
        >>> try:
        ...     mammo_ray.read_image("missing.dcm")
        ... except mammo_ray.UserError as error:
        ...     print(error)
    """


class IncompleteRunError(Exception):
    """Some work did not finish. What did is kept, and the same call continues.

    The command line prints it and exits with status 1.

    Example:
        >>> try:
        ...     mammo_ray.run("recommended", {"mammograms": "cbis"}, "runs/first")
        ... except mammo_ray.IncompleteRunError:
        ...     finished_so_far = mammo_ray.open_run("runs/first")
    """


class DamagedFileError(UserError):
    """A stored file is missing, or is not what its record lists."""

    WORDS = "is missing or damaged."

    @classmethod
    def of(cls, file: object, remedy: str) -> "DamagedFileError":
        return cls(f"{file} {cls.WORDS} {remedy}")


class NoRoomError(UserError):
    """A worker's scratch disk cannot hold a fit's pictures."""

    WORDS = "Free some space, or set TMPDIR to a folder on a larger disk."

    @classmethod
    def of(cls, folder: object, state: str) -> "NoRoomError":
        return cls(f"The scratch disk of {folder} {state}. {cls.WORDS}")
