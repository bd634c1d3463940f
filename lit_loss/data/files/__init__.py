"""Reading files one record at a time, wherever they are and however they were saved."""

from lit_loss.data.files.limits import MAX_RECORD_CHARACTERS
from lit_loss.data.files.manual import python_manual
from lit_loss.data.files.reading import read_records
from lit_loss.data.files.tables import Cells

__all__ = ["MAX_RECORD_CHARACTERS", "Cells", "python_manual", "read_records"]
