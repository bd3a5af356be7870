"""Uses python-etcd3 at the address given, before and after a failover that the caller makes between two lines."""

import sys

import etcd3


def check(got, want):
    if got != want:
        raise AssertionError(f"got {got!r}, want {want!r}")


host, port = sys.argv[1].split(":")
client = etcd3.client(host, int(port), timeout=30)
ops = client.transactions

check(len(list(client.members)), 3)
check(client.status().leader is not None, True)
events, cancel = client.watch_prefix("py/")
lease = client.lease(600)
client.put("py/a", "1")
client.put("py/z", "leased", lease=lease)
lock = client.lock("job", ttl=600)
check(lock.acquire(), True)

print("ready for the failover", flush=True)
sys.stdin.readline()

check([value for value, _ in client.get_prefix("py/", sort_order="descend")], [b"leased", b"1"])
check(client.replace("py/a", "0", "2"), False)
succeeded, _ = client.transaction(
    compare=[ops.value("py/a") == "1", ops.version("py/z") > 0],
    success=[ops.put("py/a", "2"), ops.put("py/y", "3")],
    failure=[],
)
check(succeeded, True)
check(lease.refresh()[0].TTL, 600)
check(list(lease.keys), [b"py/z"])
lease.revoke()
check(client.get("py/z"), (None, None))
check(lock.is_acquired(), True)
check(lock.release(), True)

for want in [(b"py/a", b"1"), (b"py/z", b"leased"), (b"py/a", b"2"), (b"py/y", b"3"), (b"py/z", b"")]:
    event = next(events)
    check((event.key, event.value), want)
cancel()
check(client.delete_prefix("py/").deleted, 2)
