#!/bin/sh
# Prints the ten commonest words. Files sent with the message are in /in, and files left in /out
# go back to the caller.
set -eu
{
    cat
    find /in -type f ! -name message.json -exec sh -c 'echo; cat "$1"' sh {} ';'
} | tr -s '[:space:][:punct:]' '\n' | tr '[:upper:]' '[:lower:]' | sed '/^$/d' |
    sort | uniq -c | sort -k1,1nr -k2 >/out/counts.txt
head /out/counts.txt
