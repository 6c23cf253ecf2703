"""Does seeded, random things to the files of each numbered folder here, and prints every result."""

import os
import random
import shutil


def read(path):
    with open(path) as file:
        return file.read()


def write(path, mode):
    with open(path, mode) as file:
        return file.write(mode)


def scan(path):
    return sorted((entry.path, entry.is_dir(), entry.is_file(), entry.is_symlink()) for entry in os.scandir(path))


ACTIONS = {
    "read": lambda path, _: read(path),
    "write": lambda path, _: write(path, "w"),
    "append": lambda path, _: write(path, "a"),
    "update": lambda path, _: write(path, "r+"),
    "create": lambda path, _: write(path, "x"),
    "truncate": lambda path, _: os.truncate(path, 1),
    "mkdir": lambda path, _: os.mkdir(path),
    "makedirs": lambda path, _: os.makedirs(path, exist_ok=True),
    "remove": lambda path, _: os.remove(path),
    "rmdir": lambda path, _: os.rmdir(path),
    "rmtree": lambda path, _: shutil.rmtree(path),
    "scan": lambda path, _: scan(path),
    "exists": lambda path, _: (os.path.exists(path), os.path.lexists(path), os.path.isdir(path)),
    "replace": os.replace,
    "copy": shutil.copy2,
    "symlink": lambda path, other: os.symlink(os.path.abspath(other), path),
}


def random_path(generator):
    return os.path.join(*generator.choices("abc", k=generator.choice((1, 1, 2, 2, 3))))


def shuffle(generator):
    for _ in range(30):
        name, path, other = generator.choice(list(ACTIONS)), random_path(generator), random_path(generator)
        try:
            result = ACTIONS[name](path, other)
        except OSError:
            result = "failed"
        print(name, path, other, result)
    for folder, folders, files in sorted(os.walk(".")):
        paths = [os.path.join(folder, name) for name in sorted(files)]
        print(folder, sorted(folders), [(path, os.path.isfile(path) and read(path)) for path in paths])


if __name__ == "__main__":
    for seed in sorted(filter(str.isdecimal, os.listdir())):
        os.chdir(seed)
        print("seed", seed)
        shuffle(random.Random(seed))
        os.chdir("..")
