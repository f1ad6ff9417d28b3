"""The real lease server and sampler, in a JVM. LeaseServer.scala is the other end."""

import json
import queue
import threading
import time

from gpu_check import java

FAULT_LASTS_S = 11


class Server:
    """`retire` is called, on another thread, with the pid of each worker that the ledger closes."""

    def __init__(self, retire, node_dir):
        self._process = java.start("LeaseServer", node_dir)
        self._answers = queue.SimpleQueue()
        self._turn = threading.Lock()
        threading.Thread(target=self._listen, args=(retire,), daemon=True).start()
        # By its first answer it has read the card, and so fixed its budget.
        if not self.books()["readings"]:
            # The sampler gives its reason only once the fault has lasted.
            time.sleep(FAULT_LASTS_S)
            if not self.books()["readings"]:
                raise RuntimeError("the sampler cannot read the card")

    def start_task(self, task_id):
        """Returns the task's ticket."""
        return self._ask(f"start {task_id}")

    def end_task(self, task_id):
        self._ask(f"end {task_id}")

    def books(self):
        """What `books` in LeaseServer.scala lists. `charges_mb` is by pid."""
        books = json.loads(self._ask("books"))
        books["charges_mb"] = {int(pid): mb for pid, mb in books["charges_mb"].items()}
        return books

    def _ask(self, line):
        with self._turn:
            print(line, file=self._process.stdin, flush=True)
            answer = self._answers.get()
        if answer is None:
            raise RuntimeError(f"the lease server ended with code {self._process.wait()}")
        return answer

    def _listen(self, retire):
        for line in self._process.stdout:
            kind, _, rest = line.strip().partition(" ")
            if kind == "answer":
                self._answers.put(rest)
            elif kind == "retire":
                retire(int(rest))
            else:  # Warnings, the plugin's or the JVM's, go to the check's log.
                print(line, end="", flush=True)
        self._answers.put(None)
