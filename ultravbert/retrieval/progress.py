"""The progress bar of every long job."""

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress


def progress_bar(show: bool = True) -> Progress:
    """On standard error, with the count and the time left."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    # Pages take seconds each on a CPU, so the default half minute would be too short to judge the speed by.
    return Progress(
        *columns, console=Console(stderr=True), disable=not show, speed_estimate_period=600, redirect_stdout=False
    )
