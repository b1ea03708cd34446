#!/bin/sh
# Prints one line a test, and exits with the number of failures.
failures=0

check() {
    if [ "$2" = "$3" ]; then
        echo "ok $1"
    else
        echo "not ok $1: wanted $2, got $3"
        failures=$((failures + 1))
    fi
}

latest() {
    printf 'p %s\n' "$@" | awk -f latest.awk
}

check "a higher patch wins" "p 1.0.2" "$(latest 1.0.2 1.0.1)"
check "a leading v is ignored" "p v2.0.0" "$(latest 1.0.0 v2.0.0)"
check "numbers are numbers" "p 1.10.0" "$(latest 1.9.0 1.10.0)"
check "a release beats its candidate" "p 2.0.0" "$(latest 2.0.0-rc.1 2.0.0 2.0.0-beta)"
check "build metadata does not rank" "p 1.0.0-rc+a" "$(latest 1.0.0-beta 1.0.0-rc+a 1.0.0-rc+b)"
check "the index gives the latest" "pkg0 1.19.3" "$(head -n 40 index.txt | awk -f latest.awk)"
exit "$failures"
