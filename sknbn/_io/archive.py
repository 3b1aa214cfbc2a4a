"""The saved model file: a zip archive of a versioned JSON document and its arrays."""

import json
import os
from collections.abc import Iterable
from os import PathLike
from typing import Any
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile, ZipInfo

from sklearn.utils.validation import check_is_fitted

from .._model.messages import format_bytes
from .._model.serialization import is_stored
from .files import write_atomically
from .migrations import VERSION
from .values import MAX_GROWTH, DeserializationError, Deserializer, Serializer

FORMAT_NAME, DOCUMENT_NAME = "sknbn", "model.json"
# The approximate ratio of parsed JSON's memory to its length in bytes.
JSON_MEMORY_FACTOR = 10


def save(estimator: Any, path: str | PathLike[str]) -> None:
    """Write an estimator to a file."""
    if not is_stored(estimator):
        raise TypeError(
            "Only sknbn's own estimators can be saved; use pickle for the subclass "
            f"{type(estimator).__name__}."
        )
    with (
        write_atomically(path) as temporary_path,
        ZipFile(temporary_path, "w", ZIP_DEFLATED) as archive,
    ):
        model = Serializer(archive).write(estimator)
        document = {"format": FORMAT_NAME, "version": VERSION, "model": model}
        archive.writestr(DOCUMENT_NAME, json.dumps(document))


def load(
    path: str | PathLike[str],
    *,
    trusted: Iterable[str] = (),
    max_bytes: int | None = None,
) -> Any:
    """Load a saved estimator, without running any code from the file.

    sknbn stores no training rows, but it saves a user's context transformer with all
    that the transformer stores. Some, such as `Nystroem` or `KNNImputer`, store
    training rows, and a vectorizer stores its vocabulary.

    Parameters
    ----------
    path : path
        A file from an estimator's `save`, in this release or an earlier one.
    trusted : list of str, optional
        The full names of the classes and functions, other than scikit-learn's, that
        the file's context transformers may use. The error lists any that are missing.
    max_bytes : int, optional
        The maximum unpacked size; by default, 768 MiB more than the file's size.

    Returns
    -------
    estimator
        Fitted, with the same answers and labels as when it was saved.

    Raises
    ------
    ValueError
        If the file is damaged, has a newer format version, exceeds `max_bytes`, or
        uses a name that is not in `trusted`.

    Examples
    --------
    >>> import tempfile
    >>> import sknbn
    >>> from sknbn.datasets import load_asia
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     load_asia().save(f"{directory}/asia.sknbn")
    ...     model = sknbn.load(f"{directory}/asia.sknbn")
    >>> model.query("smoke").to_dict()
    {'yes': 0.5, 'no': 0.5}
    """
    with open(path, "rb") as file:
        if not b"PK\x03\x04".startswith(file.read(4)):
            raise _make_format_error(path)
        try:
            with ZipFile(file) as archive:
                limit = max_bytes or os.path.getsize(path) + MAX_GROWTH
                _check_size(archive, path, limit)
                document = _read_document(archive, path)
                deserializer = Deserializer(archive, document["version"], list(trusted))
                check_is_fitted(model := deserializer.read(document["model"]))
        except (DeserializationError, ImportError, Warning):
            raise
        except Exception as error:  # a damaged file can raise any exception
            raise ValueError(
                f"{path} is truncated or damaged: {_describe_error(error)} Restore it "
                "from a backup, or save the model again."
            ) from error
    return model


def _describe_error(error: Exception) -> str:
    """Return the cause of a failed load as a sentence."""
    message = str(error) or type(error).__name__
    if isinstance(error, KeyError):  # its message is only the key
        message = f"The entry {message} is missing or unknown"
    elif isinstance(error, BadZipFile):
        message = f"The zip archive is invalid ({message})"
    return message if message.endswith((".", "?")) else f"{message}."


def _check_size(archive: ZipFile, path: str | PathLike[str], limit: int) -> None:
    """Raise if the declared member sizes, which `zipfile` enforces, exceed `limit`."""
    total_size = sum(map(_estimate_unpacked_size, archive.filelist))
    for member in archive.filelist:
        if total_size <= limit and member.filename.endswith(
            ".skops"
        ):  # a nested zip archive
            with ZipFile(archive.open(member)) as nested_archive:
                total_size += sum(map(_estimate_unpacked_size, nested_archive.filelist))
    if total_size > limit:
        raise DeserializationError(
            f"{path} would take {format_bytes(total_size)} unpacked, and the limit is "
            f"{format_bytes(limit)}. It may be damaged; if not, raise max_bytes."
        )


def _estimate_unpacked_size(member: ZipInfo) -> int:
    return member.file_size * (
        JSON_MEMORY_FACTOR if member.filename.endswith(".json") else 1
    )


def _read_document(archive: ZipFile, path: str | PathLike[str]) -> Any:
    # Opening a member checks its local header against the central directory.
    for member in archive.filelist:
        archive.open(member).close()
    document = (
        json.loads(archive.read(DOCUMENT_NAME))
        if DOCUMENT_NAME in archive.namelist()
        else {}
    )
    if document.get("format") != FORMAT_NAME:
        raise _make_format_error(path)
    if document["version"] > VERSION:
        raise DeserializationError(
            f"{path} has format version {document['version']}, which is newer than "
            f"version {VERSION}, the latest that this sknbn reads. Upgrade sknbn."
        )
    return document


def _make_format_error(path: str | PathLike[str]) -> DeserializationError:
    return DeserializationError(
        f"{path} is not a model saved by sknbn, or is damaged. For BIF, XMLBIF, NET or "
        "XDSL, use BayesianNetworkEstimator.read."
    )
