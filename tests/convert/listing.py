"""Run as a script, print all that Linux tells of each file under a folder."""

import hashlib
import json
import os
import stat
import sys


def describe(path, status):
    facts = {
        "mode": stat.filemode(status.st_mode),
        "owner": [status.st_uid, status.st_gid],
        "mtime": status.st_mtime_ns,
        "xattrs": {
            name: os.getxattr(path, name, follow_symlinks=False).hex()
            for name in os.listxattr(path, follow_symlinks=False)
        },
    }
    if stat.S_ISREG(status.st_mode):
        with open(path, "rb") as file:
            facts["content"] = hashlib.file_digest(file, "sha1").hexdigest()
    elif stat.S_ISLNK(status.st_mode):
        facts["target"] = os.readlink(path)
    elif stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode):
        facts["device"] = [os.major(status.st_rdev), os.minor(status.st_rdev)]
    return facts


def listing():
    found, first_names, pending = {}, {}, ["."]
    while pending:
        path = pending.pop()
        status = os.lstat(path)
        found[path[1:] or "/"] = facts = describe(path, status)
        if stat.S_ISDIR(status.st_mode):
            pending += (f"{path}/{name}" for name in sorted(os.listdir(path)))
        else:
            facts["links"] = [status.st_nlink, first_names.setdefault(status.st_ino, path[1:])]
    return found


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    json.dump(listing(), sys.stdout)
