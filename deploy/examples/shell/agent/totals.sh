#!/bin/sh
# The message's text is standard input and its files are in /in. Standard output and the files
# left in /out go back to the caller, and a non-zero exit fails the task.
set -eu
cat >/tmp/message.csv
find /tmp/message.csv /in -type f -name '*.csv' -exec awk -F, '
    { sub(/\r$/, "") }
    NF == 0 { next }
    NF != 2 || $2 !~ /^-?[0-9]+(\.[0-9]+)?$/ { print "Not NAME,AMOUNT: " $0 >"/dev/stderr"; exit 1 }
    { total[$1] += $2 }
    END { for (name in total) printf "%s,%.15g\n", name, total[name] }
' {} + >/tmp/totals.csv
sort /tmp/totals.csv | tee /out/totals.csv
