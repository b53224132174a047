#!/bin/sh
# Runs kit.py on Linux, macOS and Git Bash, with the first Python that is new enough.
kit="$(dirname "$0")/kit.py"
# Windows has a "python" that only opens its store, so each one is tried, not just looked for.
for python in python3 python py python3.14 python3.13 python3.12 python3.11 python3.10; do
    if "$python" -c "import sys; sys.exit(sys.version_info < (3, 10))" >/dev/null 2>&1; then
        exec "$python" "$kit" "$@"
    fi
done
echo "nbdist needs Python 3.10 or later, and none was found. Install one, and run this again." >&2
exit 1
