"""Documents, and writers of each format that share no code with the readers."""

import itertools
import struct

import numpy as np

EOS = 50_256


def make_documents(count, longest=40, seed=0, *, eos=EOS, bos=None):
    """Return lists of tokens, each of which occurs once in all of them but for the delimiter."""
    sizes = np.random.default_rng(seed).integers(1, longest, count).tolist()
    numbers = itertools.count(300)
    texts = [list(itertools.islice(numbers, size)) for size in sizes]
    return [[bos, *text] if bos is not None else [*text, eos] if eos is not None else text for text in texts]


def flat(documents):
    return [token for document in documents for token in document]


def tokens_of(dataset, key="input_ids"):
    return [dataset[index][key].tolist() for index in range(len(dataset))]


def write_raw(path, documents, dtype="<u2"):
    np.array(flat(documents), dtype).tofile(path)
    return path


def write_npy(path, documents, dtype="<u2"):
    with open(path, "wb") as file:
        np.save(file, np.array(flat(documents), dtype))
    return path


def write_llmc(path, documents, dtype="<u2"):
    tokens = np.array(flat(documents), dtype)
    header = [*{2: (20240520, 1), 4: (20240801, 7)}[tokens.itemsize], len(tokens), *[0] * 253]
    path.write_bytes(struct.pack("<256i", *header) + tokens.tobytes())
    return path


def write_megatron(path, documents, dtype="<u2"):
    write_raw(path, documents, dtype)
    write_megatron_index(path.with_suffix(".idx"), [len(document) for document in documents], dtype)
    return path


def write_megatron_index(path, lengths, dtype="<u2"):
    lengths, code = np.array(lengths, "<i4"), {"<u2": 8, "<i4": 4, "<f4": 7, "<f8": 6}[dtype]
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    with open(path, "wb") as file:
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(lengths) + 1))
        file.writelines(part.data for part in (lengths, offsets, np.arange(len(lengths) + 1, dtype="<i8")))


def write_datatrove(path, documents, dtype="<u2"):
    write_raw(path, documents, dtype)
    np.cumsum([len(document) for document in documents], dtype="<u8").tofile(f"{path}.index")
    return path
