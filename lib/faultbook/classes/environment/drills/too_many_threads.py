#: ulimit_data = 256M
import threading

THREADS = 256

threading.stack_size(8 << 20)
work = threading.Event()
pool = [threading.Thread(target=work.wait, daemon=True) for _ in range(THREADS)]
for thread in pool:
    thread.start()
work.set()
print(f"started {len(pool)} threads")
