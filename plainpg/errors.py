"""The exceptions that users meet."""


class UserError(ValueError):
    """A fault that the user can mend. The command line prints its message, without a traceback."""


class RewardNotFinite(UserError):
    """From one env, which does not know the run's step."""


class Stop(Exception):
    """Raise it from `on_iteration` to save the run and have `train` return the agent. The run can be resumed."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def flag(name: str) -> str:
    """A field of Args as it is typed."""
    return "--" + name.replace("_", "-")
