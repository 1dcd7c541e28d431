"""The error family. The command line prints these without a traceback."""


class TapwiseError(Exception):
    """Any failure that tapwise can explain."""


class InputError(TapwiseError):
    """Bad input or settings: exit status 2."""


class ConfigError(InputError):
    """A recipe, flag or model that cannot be used."""


class DataError(InputError):
    """An episode file that cannot be used."""


class CheckpointError(InputError):
    """A run folder or checkpoint that cannot be used."""


class EnvError(TapwiseError):
    """A device failed. The episode is tried again and is never scored."""


class DeviceLostError(EnvError):
    """A device cannot be used at all. It is set aside, and its episode goes to another."""


class ServerError(TapwiseError):
    """A model server failed, retries included. The episode is never scored."""


class LearnerLostError(TapwiseError):
    """A learner process died or froze. The run goes back to its last checkpoint."""


class ReplyError(TapwiseError):
    """The model gave `Agent` no action."""


class TrainingStoppedError(TapwiseError):
    """Training cannot usefully go on. The last good checkpoint is kept."""
