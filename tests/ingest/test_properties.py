"""Seeded random cases for id spellings and the table reader."""

import csv
import io
import random
import string

import pytest

from mammo_ray.datasets.identity import patient_names
from mammo_ray.ingestion.tables import parse_table


def respelt(parts, generator):
    marks = [generator.choice(["", "-", "_", " ", ".", "/", "'", "\u2013"]) for _ in parts[1:]]
    text = parts[0] + "".join(mark + part for mark, part in zip(marks, parts[1:], strict=True))
    return generator.choice([str.upper, str.lower, " {} ".format])(text)


@pytest.mark.parametrize("seed", range(20))
def test_spellings_of_an_id_are_one_patient_and_other_ids_are_not(seed):
    generator = random.Random(seed)
    numbers = generator.sample(range(10**8, 10**9), 40)
    ids = [[generator.choice(["P", "OBrien", "mrn"]), str(n)[:3], str(n)[3:6], str(n)[6:]] for n in numbers]
    spellings = [[respelt(parts, generator) for _ in range(4)] for parts in ids]
    every = [text for own in spellings for text in own]
    names = patient_names(every)
    assert [len({names[text] for text in own}) for own in spellings] == [1] * 40
    assert len(set(names.values())) == 40
    assert patient_names(reversed(every)) == names


@pytest.mark.parametrize(
    "ids",
    [
        ("7", "007", "7.0", " 7 "),
        ("P_00012", "p-12", "P12"),
        ("123-456-700", "123456700"),
        ("O'Brien", "OBrien", "o brien"),
        ("12-007", "12-7", "12007"),
        ("Müller", "MULLER"),
    ],
)
def test_known_spellings(ids):
    others = ("70", "0", "*", "#", "P13")
    assert len(set(patient_names([*ids, *others]).values())) == 1 + len(others)


@pytest.mark.parametrize("seed", range(60))
def test_a_table_reads_the_same_however_it_was_saved(seed):
    generator = random.Random(seed)
    letters = string.ascii_letters + ',;|\t"é '
    rows = [
        (
            f"a{n}.png",
            "x" + "".join(generator.choices(letters, k=6)) + "x",
            generator.randrange(1, 10**5) / 4 + 0.01,
        )
        for n in range(generator.randint(1, 6))
    ]
    separator, output = generator.choice(",;\t|"), io.StringIO()
    mark = generator.choice(".,")
    quoting = generator.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(
        output, delimiter=separator, lineterminator=generator.choice(["\n", "\r\n"]), quoting=quoting
    )
    writer.writerows([["Cases of 2024"], []] * generator.randint(0, 1))
    writer.writerow(map(generator.choice([str.upper, str.title, "{} ".format]), ["image", "free text", "x"]))
    for image, text, number in rows:
        writer.writerows([[]] * generator.randint(0, 1) + [[image, text, f"{number:.2f}".replace(".", mark)]])
    data = output.getvalue().encode(generator.choice(["utf-8", "utf-8-sig"]))
    read = [
        (row["image"], row["free_text"], row.number("x")) for row in parse_table(data, "t", ["image", "x"])
    ]
    assert read == [(image, text, pytest.approx(number)) for image, text, number in rows]
