-- The hub owns one database, and is no superuser.
\getenv password LAZARET_DATABASE_PASSWORD
CREATE ROLE lazaret LOGIN PASSWORD :'password';
CREATE DATABASE lazaret OWNER lazaret;
