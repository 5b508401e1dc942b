"""Runs in the emulated machine, which has no network: takes commands from a serial port, one JSON line each."""

import json
import subprocess

if __name__ == "__main__":
    with open("/dev/virtio-ports/shell", "r+b", buffering=0) as port:

        def send(value):
            rest = json.dumps(value).encode() + b"\n"
            while rest:
                rest = rest[port.write(rest) :]

        send("ready")
        for line in port:
            done = subprocess.run(json.loads(line), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            send([done.returncode, done.stdout.decode(errors="replace")])
