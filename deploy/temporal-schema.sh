#!/bin/sh
# Creates Temporal's two databases, or brings them up to this image's version. Safe to run again.
set -eu

for pair in temporal:temporal temporal_visibility:visibility; do
    tool="temporal-sql-tool --plugin postgres12 --endpoint postgres --port 5432 --user rondel --database ${pair%:*}"
    $tool create-database
    $tool setup-schema --version 0.0
    $tool update-schema --schema-dir "/etc/temporal/schema/postgresql/v12/${pair#*:}/versioned"
done
