"""The CUDA kernel's own source, run on the CPU under AddressSanitizer and UBSan."""

from buffers.cases import DATA, kernel_launches, oracle_digests, run
from buffers.cuda_on_cpu.build import sanitized_program


def test_kernel_matches_the_oracle_and_stays_inside_its_buffers(tmp_path, monkeypatch):
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")  # Leak checks need ptrace.
    (tmp_path / "data").write_bytes(DATA)
    launches = kernel_launches()
    stdin = "".join(
        f"{chunk_size} {' '.join(f'{at} {size}' for at, size in ranges)}\n"
        for chunk_size, ranges in launches
    )
    output = run(sanitized_program(), tmp_path / "data", stdin=stdin)

    buffers = [(chunk_size, *span) for chunk_size, ranges in launches for span in ranges]
    for line, (chunk_size, at, size) in zip(output.splitlines(), buffers, strict=True):
        expected = oracle_digests(DATA[at : at + size], chunk_size)
        assert list(map(int, line.split())) == expected, (chunk_size, at, size)
