//! One way to talk to both databases. Statements are written once, in what their dialects share, with
//! SQLite's `?` and `?N` for arguments. A list is an argument too: `WHERE id IN ?`.

mod pool;
mod postgres;
mod sqlite;
mod value;

use std::borrow::Cow;
use std::fmt::Write;
use std::path::PathBuf;

pub(super) use pool::Pool;
pub(crate) use postgres::Server;
pub(super) use value::{Arguments, Row, Value};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error(transparent)]
    Postgres(#[from] sqlx::Error),
    #[error("PostgreSQL did not answer in time")]
    Late,
    #[error("{0}")]
    Data(String),
}

pub(super) type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(super) fn data(cause: impl ToString) -> Self {
        Self::Data(cause.to_string())
    }
}

/// Where a store is.
#[derive(Debug, Clone)]
pub(crate) enum Location {
    File(PathBuf),
    Postgres(Server),
}

/// A connection. With SQLite its futures block, and are ready when first polled.
#[derive(Debug)]
pub(super) enum Db {
    Sqlite(rusqlite::Connection),
    Postgres(postgres::Connection),
}

#[derive(Debug, Clone)]
pub(super) struct Query {
    text: Cow<'static, str>,
    arguments: Vec<Value>,
}

pub(super) fn query(text: impl Into<Cow<'static, str>>, arguments: impl Arguments) -> Query {
    Query { text: text.into(), arguments: arguments.values() }
}

impl Query {
    /// Adds to the statement, and to its arguments.
    pub(super) fn push(&mut self, text: &str, arguments: impl Arguments) {
        self.text.to_mut().push_str(text);
        self.arguments.extend(arguments.values());
    }

    /// The text, with what `write` makes of each argument's number and value in its place.
    fn rewritten(&self, write: impl Fn(usize, &Value) -> String) -> String {
        let mut pieces = self.text.split('?');
        let (mut text, mut highest) = (pieces.next().unwrap_or_default().to_owned(), 0);
        for piece in pieces {
            let rest = piece.trim_start_matches(|c: char| c.is_ascii_digit());
            let written = piece.strip_suffix(rest).and_then(|digits| digits.parse().ok());
            let number: usize = written.unwrap_or(highest + 1);
            highest = highest.max(number);
            let value = self.arguments.get(number.saturating_sub(1)).unwrap_or(&Value::Null);
            let _ = write!(text, "{}{rest}", write(number, value));
        }
        text
    }
}

impl Location {
    pub(crate) fn is_shared(&self) -> bool {
        matches!(self, Self::Postgres(_))
    }

    pub(super) async fn connect(&self) -> Result<Db> {
        match self {
            Self::File(path) => sqlite::connect(path).map(Db::Sqlite),
            Self::Postgres(server) => server.connect().await.map(Db::Postgres),
        }
    }
}

impl std::fmt::Display for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Postgres(server) => server.fmt(f),
        }
    }
}

impl Db {
    pub(super) fn is_shared(&self) -> bool {
        matches!(self, Self::Postgres(_))
    }

    /// Lets statements, and the pauses between them, take as long as they need.
    pub(super) async fn be_patient(&mut self) -> Result<()> {
        match self {
            Self::Sqlite(_) => Ok(()),
            Self::Postgres(db) => db.be_patient().await,
        }
    }

    /// Runs statements that have no arguments. Returns how many rows PostgreSQL gave.
    pub(super) async fn script(&mut self, text: &str) -> Result<usize> {
        match self {
            Self::Sqlite(db) => Ok(db.execute_batch(text).map(|()| 0)?),
            Self::Postgres(db) => db.script(text).await,
        }
    }

    /// Returns how many rows it changed.
    pub(super) async fn run(&mut self, query: Query) -> Result<u64> {
        match self {
            Self::Sqlite(db) => sqlite::run(db, query),
            Self::Postgres(db) => db.run(query).await,
        }
    }

    /// Inserts one row into a table whose key is `number`, and returns that.
    pub(super) async fn insert_numbered(&mut self, mut insert: Query) -> Result<i64> {
        if let Self::Sqlite(db) = self {
            return sqlite::run(db, insert).map(|_| db.last_insert_rowid());
        }
        insert.push(" RETURNING number", ());
        self.first(insert).await?.ok_or_else(|| Error::data("a new row has no number"))
    }

    pub(super) async fn all<T: Row>(&mut self, query: Query) -> Result<Vec<T>> {
        let mut rows = Vec::new();
        let mut take = |cells| T::read(cells).map(|row| rows.push(row));
        match self {
            Self::Sqlite(db) => sqlite::each(db, query, &mut take)?,
            Self::Postgres(db) => db.all(query).await?.into_iter().try_for_each(take)?,
        }
        Ok(rows)
    }

    pub(super) async fn first<T: Row>(&mut self, query: Query) -> Result<Option<T>> {
        Ok(self.all(query).await?.into_iter().next())
    }
}
