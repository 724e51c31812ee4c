"""`faultbook redact` on a notebook of printed output, against reading and writing it with nbformat.

python tests/benchmarks/redaction_speed.py [MEGABYTES]
"""

import sys
import tempfile
from pathlib import Path

import nbformat
from nbformat import v4
from triage_speed import ERRORS, ORDINARY, lines, run

TOKEN = "hf_" + "Zq3Xv9Lm2Kp7Rt5Wb" * 2
TELLING = (
    '  File "/home/adal/job/train.py", line {n}, in main\n',
    "step {step}: {y:.2f} ms/token, pad_token=<pad>, saved to s3://runs/sft_adal/{n}\n",
)
COPY = "import sys, nbformat; nbformat.write(nbformat.read(sys.argv[1], 4), sys.argv[2])"


def main():
    size = float(sys.argv[1]) * 10**6 if sys.argv[1:] else 2 * 10**6
    cells = [v4.new_code_cell(f"login('{TOKEN}')")]
    while size > 0:
        text = "".join(lines([*ORDINARY * 4, *ERRORS[2:], *TELLING], 500, len(cells)))
        cells.append(v4.new_code_cell("!torchrun train.py", outputs=[v4.new_output("stream", text=text)]))
        size -= len(text)
    with tempfile.TemporaryDirectory() as folder:
        used, out = Path(folder, "used.ipynb"), Path(folder, "out.ipynb")
        nbformat.write(v4.new_notebook(cells=cells), used)
        peer = min(run([sys.executable, "-c", COPY, used, out])[1] for _ in range(3))
        for flags in ([], ["--alias-hosts"]):
            command = [sys.executable, "-m", "faultbook", "redact", used, "-o", out, "--force", *flags]
            seconds, megabytes = min(run(command)[1:3] for _ in range(3))
            assert TOKEN not in out.read_text() and "adal" not in out.read_text()
            name = " ".join(["redact", *flags])
            print(f"{name:<22}CPU {seconds:.2f} s, {seconds / peer:.2f} of nbformat's; {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
