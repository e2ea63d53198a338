"""A size-limited SQLite file of usage records. Every call blocks.

The file is opened for each transaction. So an idle agent holds no pages in memory, and a file that
was removed or set aside is simply created again. `user_version` holds the format's version.
"""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rackbank.agents.history.records import DamagedRecord, UsageRecord, pack, unpack
from rackbank.agents.json_files import set_aside

FORMAT = 1
PAGE_BYTES = 4096
HEADROOM_BYTES = 1_000_000
"""How far SQLite lets the file grow beyond the size at which records are thinned."""
_THINNED_AT_ONCE = 128
_DROPPED_AT_ONCE = 24
_SPARED = 8
"""The number of latest records that are never thinned, because they are still being added to."""
_DAMAGE_CODES = (
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_CONSTRAINT,
    sqlite3.SQLITE_MISMATCH,
)
"""No statement in this package gives any of these errors on an intact file."""


class DatabaseUnavailable(Exception):
    """The file can't be used at present. The message says why."""


class HistoryDatabase:
    """One history file.

    The table `records` has an integer primary key and the columns `time` and `data`. The table
    `notes` holds metadata by name.
    """

    def __init__(self, path: Path, columns: str, bytes_max: int, times_max: int) -> None:
        self.path, self._columns = path, columns
        self._pages_max, self._times_max = bytes_max // PAGE_BYTES, times_max

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Once a transaction ends without raising, its writes will survive a power cut."""
        try:
            self.path.parent.mkdir(exist_ok=True)
            with contextlib.closing(sqlite3.connect(self.path, isolation_level=None)) as sql:
                self._begin(sql)
                yield sql
                sql.execute("COMMIT")
        except (DamagedRecord, UnicodeDecodeError, sqlite3.Error, OSError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            is_damage = isinstance(error, DamagedRecord | UnicodeDecodeError)
            # SQLite can report an EIO as corruption, so a second look must confirm that.
            is_refuted = code == sqlite3.SQLITE_CORRUPT and not self._is_corrupt()
            if not is_damage and (code not in _DAMAGE_CODES or is_refuted):
                raise DatabaseUnavailable(f"{self.path}: {error}") from None
            set_aside(self.path)
            with contextlib.suppress(OSError):  # SQLite would replay it into the next file.
                Path(f"{self.path}-journal").unlink()
            raise DatabaseUnavailable(f"{self.path} was damaged, and has been set aside") from None

    def expire(self, sql: sqlite3.Connection) -> None:
        """Deletes old records by count, not by age, so a clock that is far ahead erases nothing."""
        # Not as a subquery, where SQLite 3.40 gives a row although the offset has passed them all.
        query = "SELECT DISTINCT time FROM records ORDER BY time DESC LIMIT 1 OFFSET ?"
        if latest_to_go := sql.execute(query, (self._times_max,)).fetchone():
            sql.execute("DELETE FROM records WHERE time <= ?", latest_to_go)

    def is_full(self, sql: sqlite3.Connection) -> bool:
        return bytes_used(sql) > self._pages_max * PAGE_BYTES

    def make_room(self, sql: sqlite3.Connection) -> None:
        """Thins the largest records until the file fits. Drops the oldest only as a last resort."""
        while self.is_full(sql):
            if not (_thin(sql) or _drop_oldest(sql)):
                return

    def _is_corrupt(self) -> bool:
        try:
            with contextlib.closing(sqlite3.connect(self.path)) as sql:
                sql.text_factory = bytes
                return sql.execute("PRAGMA integrity_check").fetchall() != [(b"ok",)]
        except (sqlite3.Error, UnicodeDecodeError) as error:
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT)
            return code & 0xFF in _DAMAGE_CODES

    def _begin(self, sql: sqlite3.Connection) -> None:
        sql.text_factory = bytes.decode  # The default reports damaged text as it would a lock.
        if (found := _pragma(sql, "user_version")) > FORMAT:
            problem = f"format {found} is from a later release; upgrade rackbank"
            raise DatabaseUnavailable(f"{self.path}: {problem}")
        sql.execute(f"PRAGMA page_size = {PAGE_BYTES}")
        sql.execute(f"PRAGMA max_page_count = {self._pages_max + HEADROOM_BYTES // PAGE_BYTES}")
        sql.execute("PRAGMA cache_size = 32")
        sql.execute("PRAGMA temp_store = MEMORY")
        # With the usual DELETE, a commit is durable only once the folder has been synced too.
        sql.execute("PRAGMA journal_mode = TRUNCATE")
        sql.execute("PRAGMA synchronous = FULL")
        # The lock comes first, or two connections could both find the file new.
        sql.execute("BEGIN IMMEDIATE")
        if not _pragma(sql, "user_version"):
            sql.execute(f"CREATE TABLE records ({self._columns})")
            sql.execute("CREATE TABLE notes (name TEXT PRIMARY KEY, data BLOB NOT NULL)")
            sql.execute(f"PRAGMA user_version = {FORMAT}")


def bytes_used(sql: sqlite3.Connection) -> int:
    return (_pragma(sql, "page_count") - _pragma(sql, "freelist_count")) * PAGE_BYTES


def read_metadata(sql: sqlite3.Connection, name: str) -> dict[str, Any]:
    row = sql.execute("SELECT data FROM notes WHERE name = ?", (name,)).fetchone()
    return unpack(row[0]) if row else {}


def write_metadata(sql: sqlite3.Connection, name: str, content: dict[str, Any]) -> None:
    sql.execute("REPLACE INTO notes VALUES (?, ?)", (name, pack(content)))


def _pragma(sql: sqlite3.Connection, name: str) -> int:
    return int(sql.execute(f"PRAGMA {name}").fetchone()[0])


def _thin(sql: sqlite3.Connection) -> bool:
    """Merges the smaller classes of the largest records. False if nothing could be merged."""
    (spared,) = sql.execute(
        "SELECT min(key) FROM (SELECT rowid AS key FROM records ORDER BY rowid DESC LIMIT ?)",
        (_SPARED,),
    ).fetchone()
    largest = sql.execute(
        "SELECT rowid FROM records WHERE rowid < :spared AND length(data) >= "
        "(SELECT avg(length(data)) FROM records WHERE rowid < :spared) "
        "ORDER BY length(data) DESC, time LIMIT :count",
        {"spared": spared, "count": _THINNED_AT_ONCE},
    ).fetchall()
    has_thinned = False
    for key in sorted(largest):
        *others, data = sql.execute("SELECT * FROM records WHERE rowid = ?", key).fetchone()
        if (record := UsageRecord.decode(data)).merge_smaller_half():
            has_thinned = True
            # An UPDATE would leave the page as it is, half empty; a DELETE merges pages.
            sql.execute("DELETE FROM records WHERE rowid = ?", key)
            marks = ", ".join("?" * (len(others) + 1))
            sql.execute(f"INSERT INTO records VALUES ({marks})", (*others, record.encode()))
    return has_thinned


def _drop_oldest(sql: sqlite3.Connection) -> bool:
    oldest = "SELECT rowid FROM records ORDER BY time LIMIT ?"
    dropped = sql.execute(f"DELETE FROM records WHERE rowid IN ({oldest})", (_DROPPED_AT_ONCE,))
    return dropped.rowcount > 0
