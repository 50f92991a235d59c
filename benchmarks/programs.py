"""What `gpuleak run` and `gpuleak attach` cost a program.

python benchmarks/programs.py [cost | pauses | memory | attaches]    # by default, all
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

RUN = ["-m", "pytest_gpuleak", "run", "--report-only", "--json=report.json"]
TRAINING = """
import sys, time, torch
torch.set_num_threads(1)
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))
optimiser, kept, longest = torch.optim.Adam(model.parameters()), [], 0
for step in range(int(sys.argv[2])):
    began = time.perf_counter()
    optimiser.zero_grad(), (output := model(torch.ones(64, 256))).sum().backward(), optimiser.step()
    kept += [output.detach()] * (sys.argv[1] == "leak")
    longest = max(longest, time.perf_counter() - began) * (step > 3)
print(longest)
"""
WHOLE_TIME = """
import subprocess, sys, time
began = time.perf_counter()
subprocess.run([sys.executable, *sys.argv[1:]], capture_output=True, check=True)
print(time.perf_counter() - began)
"""
# The monitor's clock runs a hundred times too fast, so a minute stands for an hour and a half.
LONG = """
import time
from pytest_gpuleak.monitor import gauges
gauges._SHORTEST_REST, gauges._REST_FACTOR = 0.0005, 1
time.sleep(60)
"""
BUSY = """
import json, sys, threading
def work():
    while True: assert len(json.loads(json.dumps([bytes(n).hex() for n in range(300)]))) == 300
threading.Thread(target=work, daemon=True).start()
print(flush=True)
work()
"""


def python(folder, source, *arguments, prefix=()):
    Path(folder, "main.py").write_text(source)
    command = [sys.executable, *prefix, "main.py", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout


def cost(folder):
    def seconds(*prefix):
        return float(python(folder, TRAINING, "clean", "8000", prefix=["-c", WHOLE_TIME, *prefix]))

    pairs = [(seconds(), seconds(*RUN)) for _ in range(3)]
    ratios = [watched / plain for plain, watched in pairs]
    print(f"a clean training of {pairs[0][0]:.0f} s: {median(ratios):.3f} times as long", end=" ")
    print(f"({min(ratios):.3f} to {max(ratios):.3f})")


def pauses(folder):
    longest = float(python(folder, TRAINING, "leak", "4000", prefix=RUN))
    (cause,) = json.loads(Path(folder, "report.json").read_text())["causes"]
    print(f"a training that leaks into {cause['id']}: its longest step took {longest:.2f} s")


def memory(folder):
    python(folder, LONG, prefix=RUN)
    history = json.loads(Path(folder, "report.json").read_text())["tests"][0]["history"]
    early, late = (min(p["host"] for p in history if n < p["seconds"] < n + 9) for n in (20, 50))
    print(f"in the time of 50 minutes the heap grew by {late - early:,} B; {len(history)} points")


def attaches(folder):
    with subprocess.Popen([sys.executable, "-c", BUSY], stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        command = [sys.executable, "-m", "pytest_gpuleak", "attach", str(job.pid)]
        done = [subprocess.run(command, capture_output=True).returncode for _ in range(100)]
        print(f"{done.count(0)} of 100 attaches answered; it still runs: {job.poll() is None}")
        job.kill()


if __name__ == "__main__":
    for name in sys.argv[1:] or ["cost", "pauses", "memory", "attaches"]:
        with tempfile.TemporaryDirectory() as scratch:
            globals()[name](scratch)
