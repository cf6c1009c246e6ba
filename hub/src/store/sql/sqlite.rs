//! SQLite, called on the thread that asks: a hand-off costs more than most statements do.

use std::borrow::Cow;
use std::path::Path;

use rusqlite::types::{Assign, ValueRef};
use rusqlite::{CachedStatement, Connection, ToSql, params_from_iter};

use super::{Error, Query, Result, Value};

pub(super) fn connect(path: &Path) -> Result<Connection> {
    let db = Connection::open(path)?;
    db.set_prepared_statement_cache_capacity(128);
    // Without the last, what has been erased would stay in the file's free pages.
    db.execute_batch(
        "PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON",
    )?;
    Ok(db)
}

impl ToSql for Value {
    fn to_sql(&self, to: Assign) -> rusqlite::Result<()> {
        match self {
            Self::Null => to.assign_null(),
            Self::Integer(number) => to.assign_int(*number),
            Self::Text(text) => text.to_sql(to),
            Self::Bytes(bytes) => bytes.to_sql(to),
            Self::Integers(all) => serde_json::json!(all).to_string().into_sql(to),
            Self::Texts(all) => serde_json::json!(all).to_string().into_sql(to),
            Self::Blobs(_) => Err(rusqlite::Error::InvalidQuery),
        }
    }
}

fn prepare<'a>(db: &'a Connection, query: &Query) -> Result<CachedStatement<'a>> {
    let is_list = |value: &Value| matches!(value, Value::Integers(_) | Value::Texts(_));
    let text = match query.arguments.iter().any(is_list) {
        false => Cow::Borrowed(&*query.text),
        true => Cow::Owned(query.rewritten(|number, value| match is_list(value) {
            true => format!("(SELECT value FROM json_each(?{number}))"),
            false => format!("?{number}"),
        })),
    };
    Ok(db.prepare_cached(&text)?)
}

pub(super) fn run(db: &Connection, query: Query) -> Result<u64> {
    Ok(prepare(db, &query)?.execute(params_from_iter(&query.arguments))? as u64)
}

/// Hands over one row at a time, so that many are never held in two forms.
pub(super) fn each(
    db: &Connection,
    query: Query,
    take: &mut dyn FnMut(Vec<Value>) -> Result<()>,
) -> Result<()> {
    let mut statement = prepare(db, &query)?;
    let width = statement.column_count();
    let cell = |row: &rusqlite::Row<'_>, at| match row.get_ref(at)? {
        ValueRef::Null => Ok(Value::Null),
        ValueRef::Integer(number) => Ok(Value::Integer(number)),
        ValueRef::Text(text) => Ok(str::from_utf8(text).map_err(Error::data)?.into()),
        ValueRef::Blob(bytes) => Ok(bytes.into()),
        ValueRef::Real(_) => Err(Error::data("a stored number is not whole")),
    };
    let mut rows = statement.query(params_from_iter(&query.arguments))?;
    while let Some(row) = rows.next()? {
        // Collecting results would not know the length, and would grow each row twice.
        let mut cells = Vec::with_capacity(width);
        (0..width).try_for_each(|at| cell(row, at).map(|value| cells.push(value)))?;
        take(cells)?;
    }
    Ok(())
}
