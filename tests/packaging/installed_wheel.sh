#!/usr/bin/env bash
# Builds the wheel, installs it into a new environment outside the checkout, and uses it there.
# Given a requirement such as git+file:///path/to/checkout, it installs that instead.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"${PYTHON:-python3}" -m venv env
mkdir source
git -C "$root" ls-files -z | tar -C "$root" --null -T - -cf - | tar -C source -xf -
if [ $# -eq 0 ]; then
    env/bin/pip wheel --quiet --no-deps --wheel-dir dist ./source
    set -- dist/*.whl
fi
env/bin/pip install --quiet "$1" ./source/tests/fifth_target
cp source/tutorials/01_*.py source/tests/packaging/every_target.py .
rm -rf source

env/bin/kernellang demo
env/bin/python 01_*.py
env/bin/python every_target.py
