"""Holds many clients on a real server, with bad requests mixed in and a replica killed, and checks every reply."""

import argparse
import base64
import io
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

import psutil

from la_neuron import NeuronDetector, demo
from scripts.scenes import KINDS, make_scene

PICTURES = 48
WARM_SHARE, KILL_SHARE = 0.2, 0.4  # of the run: in five minutes, the first minute and the end of the second
PING_LIMIT, GROWTH_LIMIT = 2.0, 0.10
FORMS = {"json": 40, "raw": 15, "stream": 15, "lines": 5, "queries": 5, "leave": 5, "damaged": 5, "typo": 5, "junk": 5}
BAD_FORMS = {"damaged": "ImageError", "typo": "InputError", "junk": "InputError"}
CLEAR_REFUSALS = {429: "BusyError", 503: "UnavailableError", 500: "ReplicaLostError"}


@dataclass(frozen=True)
class Case:
    image: bytes
    labels: list[str]
    token_ids: list[int]  # what a detector of our own answers, alone


def make_cases(model: str) -> list[Case]:
    chance, cases = random.Random(0), []
    with NeuronDetector.open(model) as detector:
        for _ in range(PICTURES):
            scene = make_scene(chance, (chance.randrange(112, 225), chance.randrange(112, 225)), chance.randint(2, 5))
            scene.image.save(file := io.BytesIO(), "PNG")
            labels = chance.sample(KINDS, 3)
            cases.append(Case(file.getvalue(), labels, detector.detect(scene.image, labels, temperature=0).token_ids))
    return cases


def make_request(form: str, case: Case, chance: random.Random) -> tuple[str, bytes, dict[str, str]]:
    image = case.image + chance.randbytes(chance.choice([0, 8]))  # half are new to the router
    if form == "raw":
        return f"/invocations?temperature=0&labels={','.join(case.labels)}", image, {}
    query: dict[str, Any] = {"queries": [{"labels": case.labels}] * 3} if form == "queries" else {"labels": case.labels}
    query |= {"temprature" if form == "typo" else "temperature": 0, "stream": form == "stream"}
    body = json.dumps(
        {"image": base64.b64encode(image[:90] if form == "damaged" else image).decode(), **query}
    ).encode()
    if form == "lines":
        return "/invocations", b"\n".join([body] * 3), {"Content-Type": "application/jsonlines"}
    return "/invocations", body[: chance.randrange(1, len(body))] if form == "junk" else body, {}


def verdict(form: str, case: Case, status: int, body: bytes) -> str:
    records = [json.loads(line) for line in body.splitlines()]
    outcomes = [each.get("result", each) for record in records for each in record.get("results", [record])]
    answers = [each["token_ids"] for each in outcomes if "token_ids" in each]
    errors = [each for each in outcomes if "error" in each]
    if any(answer != case.token_ids for answer in answers):
        return "FAULT: a wrong answer"
    if errors and all(CLEAR_REFUSALS.get(each["status"]) == each["type"] for each in errors):
        return f"refused: {errors[0]['status']} {errors[0]['type']}"
    if form in BAD_FORMS and status == 400 and errors[0]["type"] == BAD_FORMS[form]:
        return "bad request, refused with 400"
    if form not in BAD_FORMS and status == 200 and len(answers) == (3 if form in ("lines", "queries") else 1):
        return "right answer"
    return f"FAULT: {form} got {status} {body[:100]!r}"


def client(port: int, cases: list[Case], seed: int, until: float) -> list[tuple[str, float]]:
    chance, outcomes = random.Random(seed), []
    with closing(HTTPConnection("127.0.0.1", port, timeout=70)) as connection:
        while (began := time.monotonic()) < until:
            case, [form] = chance.choice(cases), chance.choices(list(FORMS), list(FORMS.values()))
            try:
                connection.request("POST", *make_request(form, case, chance))
                if form == "leave":
                    time.sleep(chance.random())
                    outcome = "left before the reply"
                else:
                    reply = connection.getresponse()
                    outcome = verdict(form, case, reply.status, reply.read())
            except (OSError, HTTPException, ValueError) as error:
                outcome = f"FAULT: {form} ended in {error!r}"
            outcomes.append((outcome, time.monotonic() - began))
            if outcome.startswith(("left", "FAULT")):
                connection.close()
            if outcome.startswith(("refused", "FAULT")):
                time.sleep(0.5 + chance.random())
    return outcomes


def ping(port: int) -> tuple[int, float]:
    began = time.monotonic()
    with closing(HTTPConnection("127.0.0.1", port, timeout=70)) as connection:
        connection.request("GET", "/ping")
        return connection.getresponse().status, time.monotonic() - began


def logged(log: Path, event: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in log.read_text().split("\n")[:-1] if f'"event": "{event}"' in line]


def resident_mib(front: psutil.Process) -> dict[int, float]:
    sizes = {}
    for process in (front, *front.children()):
        with suppress(psutil.NoSuchProcess):
            sizes[process.pid] = process.memory_info().rss / 2**20
    return sizes


def hold(server: psutil.Popen, log: Path, cases: list[Case], clients: int, seconds: float) -> bool:
    while not logged(log, "ready"):
        if server.poll() is not None:
            sys.exit(log.read_text())
        time.sleep(0.2)
    port, began = int(logged(log, "listening")[0]["url"].rpartition(":")[2]), time.monotonic()
    victim, replicas = psutil.Process(logged(log, "replica ready")[0]["pid"]), len(logged(log, "replica ready"))
    pings, memory, killed = [], [], False
    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, port, cases, seed, began + seconds) for seed in range(clients)]
        while (share := (time.monotonic() - began) / seconds) < 1:
            pings.append(ping(port))
            memory += [resident_mib(server)] if share >= WARM_SHARE else []
            if share >= KILL_SHARE and not killed:
                victim.kill()
                killed = True
            time.sleep(0.2)
    replaced = len(logged(log, "replica ready")) == replicas + 1
    return report([each for future in running for each in future.result()], pings, memory, replaced)


def spread(seconds: list[float]) -> str:
    return f"median {statistics.median(seconds):.3f} s, slowest {max(seconds):.3f} s"


def report(
    outcomes: list[tuple[str, float]], pings: list[tuple[int, float]], memory: list[dict[int, float]], replaced: bool
) -> bool:
    print(f"{len(outcomes):,} requests")
    for outcome, count in Counter(outcome for outcome, _ in outcomes).most_common():
        times = [seconds for each, seconds in outcomes if each == outcome]
        print(f"{count:>8,}  {outcome}: {spread(times)}")
    times, failed = [seconds for _, seconds in pings], sum(status != 200 for status, _ in pings)
    print(f"/ping: {len(pings):,} calls, {failed} failed: {spread(times)}")
    growths = []
    # The killed replica starts afresh, which could hide a leak in the total.
    for title, kept in (("all processes", None), ("those never killed", memory[0].keys() & memory[-1].keys())):
        totals = [sum(size for pid, size in sample.items() if kept is None or pid in kept) for sample in memory]
        growths.append(max(totals) / totals[0] - 1)
        print(
            f"memory of {title}: {totals[0]:,.0f} MiB once warm, {max(totals):,.0f} at most after ({growths[-1]:+.1%})"
        )
    checks = {
        "every request got its own answer or a clear refusal": not any("FAULT" in each for each, _ in outcomes),
        "the killed replica was replaced": replaced,
        f"/ping passed, within {PING_LIMIT:g} s": not failed and max(times) < PING_LIMIT,
        f"memory grew by under {GROWTH_LIMIT:.0%}": max(growths) < GROWTH_LIMIT,
    }
    print("\n".join(f"{'ok  ' if passed else 'FAIL'} {check}" for check, passed in checks.items()))
    return all(checks.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default=str(demo.CHECKPOINT), help="a checkpoint or a cpu artifact (default: the demo)"
    )
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--replicas", default="2")
    parser.add_argument("--max-prompts", default="24", help="a replica; low, so that 64 clients meet the limit")
    arguments = parser.parse_args()
    cases = make_cases(arguments.model)
    flags = ["--host=127.0.0.1", "--port=0", "--replicas", arguments.replicas, "--max-prompts", arguments.max_prompts]
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        command = [sys.executable, "-m", "la_neuron", "serve", arguments.model, *flags]
        with psutil.Popen(command, stderr=log, stdin=subprocess.DEVNULL) as server:
            try:
                return 0 if hold(server, Path(log.name), cases, arguments.clients, arguments.seconds) else 1
            finally:
                with suppress(psutil.NoSuchProcess):
                    server.terminate()


if __name__ == "__main__":
    sys.exit(main())
