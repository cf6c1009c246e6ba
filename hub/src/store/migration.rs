//! Brings a database to the present format. Each step is one transaction, and none is ever edited.

use super::sql::{self, Db, Location, query};
use super::writer::LOCK;
use crate::refusal::{Kind, Refusal, Result};

pub(super) const FORMAT: u32 = 6;

/// By the format that each leads to.
const SQLITE: &[(u32, &str)] = &[
    (1, include_str!("schema/sqlite-1.sql")),
    (2, include_str!("schema/sqlite-2.sql")),
    (3, include_str!("schema/sqlite-3.sql")),
    (4, include_str!("schema/sqlite-4.sql")),
    (5, include_str!("schema/sqlite-5.sql")),
    (6, include_str!("schema/sqlite-6.sql")),
];
const POSTGRES: &[(u32, &str)] =
    &[(5, include_str!("schema/postgres-5.sql")), (6, include_str!("schema/postgres-6.sql"))];

impl Location {
    pub(super) fn unusable(&self, cause: impl std::fmt::Display) -> Refusal {
        match self {
            Self::File(path) => Refusal::file(path, cause),
            Self::Postgres(server) => Kind::Failed
                .refuse("database_unusable", format!("{server}: {cause}; check `database`")),
        }
    }

    /// Whether a hub has ever used it.
    pub(crate) async fn has_data(&self) -> Result<bool> {
        let Self::File(path) = self else {
            let (mut db, any) = (self.migrated().await?, query("SELECT size FROM log_head", ()));
            return db
                .first::<i64>(any)
                .await
                .map(|head| head.is_some())
                .map_err(|e| self.unusable(e));
        };
        Ok(path.exists())
    }

    /// A connection to it in the present format. One of a later format is left untouched.
    pub(super) async fn migrated(&self) -> Result<Db> {
        let migrate = async {
            let mut db = self.connect().await?;
            let found = format_of(&mut db).await?;
            if found <= FORMAT && !db.is_shared() {
                db.all::<String>(query("PRAGMA journal_mode = WAL", ())).await?;
            }
            if found < FORMAT {
                take_steps(&mut db).await?;
                db = self.connect().await?;
            }
            Ok::<_, sql::Error>((found, db))
        };
        match migrate.await.map_err(|error| self.unusable(error))? {
            (..=FORMAT, db) => Ok(db),
            (found, _) => Err(self.unusable(format!("format {found} needs a newer Lazaret"))),
        }
    }
}

async fn format_of(db: &mut Db) -> sql::Result<u32> {
    let statement = match db.is_shared() {
        false => "PRAGMA user_version",
        true if db.script("SELECT 1 WHERE to_regclass('format') IS NULL").await? > 0 => {
            return Ok(0);
        }
        true => "SELECT number FROM format",
    };
    Ok(db.first(query(statement, ())).await?.unwrap_or(0))
}

async fn take_steps(db: &mut Db) -> sql::Result<()> {
    db.be_patient().await?;
    let (steps, record) = match db.is_shared() {
        false => (SQLITE, "PRAGMA user_version ="),
        true => {
            // Other replicas may be starting too. It is held until the connection closes.
            db.script(&format!("SELECT pg_advisory_lock({LOCK})")).await?;
            (POSTGRES, "UPDATE format SET number =")
        }
    };
    let found = format_of(db).await?;
    for (format, step) in steps.iter().filter(|(format, _)| *format > found) {
        db.script(&format!("BEGIN; {step} {record} {format}; COMMIT")).await?;
    }
    Ok(())
}
