"""Runs a script as two ranks, each in a network namespace of its own: `slow_link.py DELAY_MS SCRIPT [ARG...]`.

This process is their link, and holds back each packet by the delay. It needs `unshare`, `ip` and `/dev/net/tun`.
"""

import fcntl
import os
import queue
import socket
import struct
import subprocess
import sys
import threading
import time

TUNSETIFF, TUN_WITHOUT_HEADERS = 0x400454CA, 0x1001
MTU = 65000


def as_rank(rank: int, relay: socket.socket, script: list[str]) -> None:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", b"link0", TUN_WITHOUT_HEADERS))
    commands = f"link set lo up\naddress add 10.0.0.{rank + 1}/24 dev link0\nlink set link0 mtu {MTU} up\n"
    subprocess.run(["ip", "-batch", "-"], input=commands, text=True, check=True)
    socket.send_fds(relay, [b"."], [device])
    place = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "29500"}
    os.execve(sys.executable, [sys.executable, *script], {**os.environ, **place, "GLOO_SOCKET_IFNAME": "link0"})


def carry(source: int, target: int, delay: float) -> None:
    packets: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def receive() -> None:
        while packet := os.read(source, MTU):
            packets.put((time.monotonic() + delay, packet))

    threading.Thread(target=receive, daemon=True).start()
    while True:
        due, packet = packets.get()
        time.sleep(max(0, due - time.monotonic()))
        os.write(target, packet)


def main(delay: float, script: list[str]) -> int:
    ranks, devices = [], []
    for rank in range(2):
        ours, theirs = socket.socketpair()
        command = ["unshare", "--map-root-user", "--net", sys.executable, __file__, f"rank={rank}", *script]
        with theirs:
            ranks.append(subprocess.Popen(command, stdin=theirs))
        devices += socket.recv_fds(ours, 1, 1)[1]
    for pair in (devices, devices[::-1]):
        threading.Thread(target=carry, args=(*pair, delay), daemon=True).start()
    return max(abs(each.wait()) for each in ranks)


if __name__ == "__main__":
    if sys.argv[1].startswith("rank="):
        as_rank(int(sys.argv[1][5:]), socket.socket(fileno=0), sys.argv[2:])
    sys.exit(main(float(sys.argv[1]) / 1000, sys.argv[2:]))
