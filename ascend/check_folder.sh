#!/usr/bin/env bash
# check_folder.sh FOLDER: fails unless the toolkit can build and install there. Its msopgen refuses
# most other characters, and its installer splits a path at spaces and then writes to the parts.
LC_ALL=C
for path in "$1" "$(realpath -m "$1")"; do
  if [[ $path == *[!A-Za-z0-9/._+-]* ]]; then
    echo "error: the toolkit's scripts cannot work in '$path'. Move the project to a path that has" \
      "only ASCII letters, digits and / . _ + -" >&2
    exit 1
  fi
done
