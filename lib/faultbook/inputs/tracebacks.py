"""Recognise Python's tracebacks, as the interpreter, Rich and IPython print them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import dropwhile, islice, takewhile
from typing import Literal

from msgspec import Struct, structs

from faultbook.inputs.lines import Line
from faultbook.inputs.scanner import LogPosition, Numbered
from faultbook.records.diagnosis import LIBRARY_FRAME

# For the scanner. An exception with another kind of name is found from its traceback's first line.
ANCHORS = [r"Error[:^\r\n]", r"Exception[:\r\n]", r"Traceback \(most recent call"]

_NAME = r"(?:[A-Za-z_][\w<>]*\.)*"
_EXCEPTION = re.compile(
    rf"(?<![\w.'\"`/])({_NAME}(?:[A-Z_]\w*Error|(?:[A-Z]\w*)?Exception|(?<=\.)Error)|^KeyboardInterrupt)"
    r"(?:(?: {4}|[ ^]*\^)?:[\s^]*(.*)|[ ^]*\^$|$)"  # another rank's indentation or underlining may come between
)
_ANY_EXCEPTION = re.compile(
    rf"\s*(?!File$)({_NAME}[A-Z][a-z]\w+|(?:[\w<>]+\.)+[a-zA-Z_]\w+)(?::(?! \[[A-Z]+\](?: |$))\s*(.*)|$)"
)
_QUALIFIED = re.compile(r"(?:[a-z_]\w*\.)+[A-Z]\w+")
_HEADER = re.compile(r"Traceback \(most recent call")
_FRAMES = (
    re.compile(r'File "(?P<path>[^"]+)", line (?P<line>\d+)(?:, in (?P<name>\S+))?'),
    re.compile(r"^│ (?P<path>[^\s│❱]\S*):(?P<line>\d+) in (?P<name>[^\s│]*)"),
    re.compile(r"^File (?P<path>\S+):(?P<line>\d+)(?:, in (?:\w+\.)*(?P<name>[^\s(]+))?"),
    re.compile(r"^(?P<path>Cell In ?\[\d+\]), line (?P<line>\d+)(?:, in (?P<name>[^\s(]+))?"),
    # Of VS Code, and of IPython 8.0 to 8.4.
    re.compile(r"^(?P<path>\S.*\.ipynb Cell \d+|Input In \[\d+\])[',]? (?P<line>)(?:line \d+$|in (?P<name>[^\s(]+))"),
    re.compile(r"^(?P<path>\S+\.py|<ipython-input\S+>) in (?P<line>)(?P<name>[^\s(]+)"),
)
_NO_LINE_NUMBER = ", line 0, "  # as `as_frame` spells it
_CELL_HEADER = re.compile(r"[\w.]* *Traceback \(most recent call last\)$")  # a kernel prints only what nobody caught
_ARROW = re.compile(r"-+> *(?:<a href[^>]*>)?(\d+)\b")  # IPython marks the line that raised
_LISTED = re.compile(r"(?=[ \d]{7}(?: |$)) +\d+(?: |$)")  # IPython lists a whole statement, of any length
_GOES_ON = re.compile(r"^\s|\b(?:[Ee]rror|failed)\b")
_SOURCE_LINE = re.compile(r" {4}\S|[ ^~]+$")
_OTHER_OUTPUT = re.compile(r"^(?:srun|slurmstepd|wandb)\b|%\||\bloss\W{1,3}\d")
_RAISE = re.compile(r" {4}raise (\w+(?:Error|Exception))\((?:f?[\"']([\w ]*))?")
_FULL_ROW = re.compile(r"│ (\S{40,}) │")
_CHAIN = re.compile(r"During handling of the above exception|The above exception was the direct cause")
# An exception that reached one of these frames had nobody left to catch it.
_ENTRY = re.compile(r", in (?:<module>|_run_module_as_main|_bootstrap|_wrap$)|\"Cell In|errors/__init__\.py")
# Python, or a library, prints the traceback that follows and carries on. The threads only report or clean up.
_IGNORED = re.compile(
    r"Exception ignored|--- Logging error ---|Error in atexit|Error in sys.excepthook|Error processing line \d+ of"
    r"|Exception in thread (?:ChkStopThr|IntMsgThr|NetStatThr|MsgRouterThr|SystemMonitor)|Exception in callback"
    r"|Exception in thread \S+ \(\w*(?:monitor|gpu_(?:stat|usage|util))\w*\)"
    r"|compiled using NumPy 1\.x|some modules will need time to support NumPy"
    r"|Could not load bitsandbytes native library|bitsandbytes library load error"
    r"|safe to ignore this error|This is expected if one of the workers has crashed"
)
_WARNING = re.compile(r"\.py:\d+: \w*Warning: .*:$")
# These libraries report on training, and do none.
_REPORTER = re.compile(r"[/\\](?:wandb[/\\]sdk|tensorboardX|tqdm|comet_ml|swanlab|mlflow)[/\\]")
# A kernel prints what nobody caught in IPython's style, so a cell's frame in Python's own was printed by a handler.
_CAUGHT_IN_A_CELL = re.compile(r'File "/\S*/ipykernel_\d+/\d+\.py"')
# Python prints what these catch, and goes on. A log handler's heading may have gone to another stream.
_CARRIES_ON = re.compile(r'logging[/\\]\w+\.py", line \d+, in emit$|util\.py", line \d+, in _run_finalizers$')
_SAVING = re.compile(
    r", in (?:save_(?:checkpoint|state|model|16bit_model)|full_tensor|(?:get_\w*)?state_dict)$|state_dict_saver\.py"
)
_BACKWARD = re.compile(r", in (?:backward|_engine_run_backward)$")
OF_PARSING = ("SyntaxError", "IndentationError", "TabError")
_OPTIONAL_IMPORT = "A matching Triton is not available"  # xformers then prints the traceback that it caught
# Hydra cuts its own frames from the traceback, and then exits. detectron2 logs the exception and raises it again.
_NOT_HANDLED = re.compile(r"Error executing job with overrides|.*train_loop\b.*Exception during training:")
_MOST_FRAMES_OF_ONE = 60  # more than this, most of them repeats, are those of several processes
_GAP_LINES = 6  # of other output, within a traceback
_SCRIPTED_LINE = "<--- HERE"  # TorchScript's compiler points at it, below its message
_COMPILED_CODE = "from user code:"
_CRASHED_THREAD = ("Current thread 0x", "Stack (most recent call first)")
_DUMPED = re.compile(r'Timeout \([\d:.]+\)!|(?:Current t|T)hread 0x| +File ".*", line \d+ in | +<no Python frame>')
_FIRST_FRAME = re.compile(rb'File "[^"\n]{0,300}", line \d+')
_ANNOUNCING = ("CellExecutionError", "PapermillExecutionError", "CheckpointException", "actor_mesh.ActorError")
HEADER = b"Traceback (most recent call"
PASSED_ON = "Caught "  # as in `Caught KeyError in DataLoader worker`, with which torch raises a worker's error again
AT_IMPORT = ("ImportError", "ModuleNotFoundError", "SyntaxError", "IndentationError")


class Raised(Struct):
    """An exception, with as much of its traceback as the log holds."""

    name: str
    message: str
    frames: list[Numbered] = []  # outermost first
    start: int | None = None  # the line on which its traceback, or the chain of them, begins
    intro: str = ""  # the lines just before that
    logged_at: float | None = None  # the time of a logger's ERROR just above it, as `logger.exception` prints one
    logged_by: int | None = None  # the rank in that line's label
    uncaught: bool = False
    ignored: bool = False  # Python printed it and carried on
    in_thread: bool = False  # it ended a thread other than the main one
    chained: bool = False  # another exception was raised while this one was handled
    tangled: bool = False  # several processes printed it at once, so its message may hold bits of their lines
    statement: str = ""  # the source line under the outermost frame
    sequel: str = ""  # what an `assert` without a message tested, or the line on which a message goes on

    @property
    def in_library(self) -> bool:
        """No frame is the user's own."""
        return all(LIBRARY_FRAME.search(line.body) for _, line in self.frames)

    @property
    def of_script(self) -> bool:
        """It ended a script, which flushes its output before the traceback. A module or a child does so after it."""
        return any((as_frame(line.body) or "").endswith("in <module>") for _, line in self.frames[:1])

    @property
    def of_module(self) -> bool:
        """It ended the user's `python -m`. A library's service is started in the same way, but is not the job."""
        return not self.in_library and "in _run_module_as_main" in self.frames[0][1].body

    @property
    def in_tracker(self) -> bool:
        """An experiment tracker raised it."""
        return any(_REPORTER.search(line.body) and "tqdm" not in line.body for _, line in self.frames[-1:])

    @property
    def in_worker(self) -> bool:
        """A loader's worker or a replica raised it, and torch passed it on."""
        return PASSED_ON in self.intro

    @property
    def passes_on(self) -> bool:
        """torch raised it to pass on a worker's or a replica's exception, whose own traceback follows."""
        return self.message.startswith(PASSED_ON)

    @property
    def stage(self) -> Literal["saving", "backward", "other"]:
        """The part of training that a library's frames show."""
        bodies = [line.body for _, line in self.frames if LIBRARY_FRAME.search(line.body)]
        if any(map(_SAVING.search, bodies)):
            return "saving"
        return "backward" if any(map(_BACKWARD.search, bodies)) else "other"

    @property
    def announces_another(self) -> bool:
        """It says that a cell, a distributed checkpoint or one of Monarch's actors failed. Their exception follows."""
        return self.name.endswith(_ANNOUNCING)

    @property
    def sums_up_others(self) -> bool:
        """Ray Tune says that trials failed. Their own exceptions came before."""
        return self.name.endswith("TuneError")

    @property
    def is_given_up(self) -> bool:
        """A framework caught it only to print it."""
        return bool(_NOT_HANDLED.match(self.intro))

    @property
    def in_task(self) -> bool:
        """It ended a task of asyncio that nobody awaits."""
        return "exception was never retrieved" in self.intro


def as_frame(body: str) -> str | None:
    """A frame in any style, as the interpreter would print it."""
    for style in _FRAMES:
        if found := style.search(body):
            name = (found["name"] or "?").replace("<cell", "<module>")  # from `<cell line: 3>`
            return f'  File "{found["path"]}", line {found["line"] or 0}, in {name}'
    return None


def is_header(body: str) -> bool:
    return bool(_HEADER.search(body))


def is_ignored(place: LogPosition) -> bool:
    """Whether the lines before a traceback's first say that the program carried on."""
    return any(_IGNORED.search(line.body) for _, line in islice(_own(place, place.before()), 2))


def origin(data: bytes, header: int) -> int:
    """Equal for tracebacks that begin at one frame and are introduced alike. `header` is the offset of its line."""
    frame = _FIRST_FRAME.search(data, header, header + 2000)
    intro = data[max(0, header - 300) : header].decode(errors="replace")
    return hash((frame and frame[0], bool(_IGNORED.search(intro))))


def is_entry(body: str) -> bool:
    in_thread = "threading.py" in body  # a thread's end is not the job's
    return bool(_ENTRY.search(as_frame(body) or "")) and not (in_thread or _CAUGHT_IN_A_CELL.search(body))


def named_exception(body: str) -> Raised | None:
    found = _EXCEPTION.search(body) if "Error" in body or "Exception" in body or "Interrupt" in body else None
    if not found:
        return None
    name, message = _once(found[1]), found[2] or ""
    return Raised(name, message if name == found[1] else _once(message.lstrip(": ")))


def qualified_exception(body: str) -> Raised | None:
    """One whose name does not say that it is an exception, such as `zipfile.BadZipFile`."""
    found = _ANY_EXCEPTION.fullmatch(body)
    return Raised(found[1], found[2] or "") if found and _QUALIFIED.fullmatch(found[1]) else None


def _once(text: str) -> str:
    """Ranks that raise together write each part in turn, as in `KeyErrorKeyError: : 'labels''labels'`."""
    return text[: (text + text).find(text, 1)]


def _own(place: LogPosition, lines: Iterable[Numbered]) -> Iterator[Numbered]:
    """Python gives every line of a traceback the same prefix."""
    writer = place.line.writer
    return (pair for pair in lines if pair[1].writer == writer and pair[1].body.strip())


def _leads(body: str, name: str) -> bool:
    return body.lstrip(" ^|E│").startswith(name.lstrip("E"))


def traced(place: LogPosition, raised: Raised) -> Raised | None:
    """Add the traceback. None if the line only mentions an exception."""
    above = _own(place, place.before())
    before = list(islice(above, 4))
    leads = _leads(place.line.body, raised.name)
    if not leads and not any(as_frame(line.body) for _, line in before):
        return None
    gap, chain, in_a_cell = 0, False, False
    for at, (number, line) in enumerate(before):
        before += islice(above, 1)  # it stays ahead of the loop, so that only the traceback's lines are parsed
        if is_header(line.body):
            raised.start, in_a_cell = number, in_a_cell or bool(_CELL_HEADER.match(line.body))
            raised.intro = "\n".join(line.body for _, line in before[at + 1 : at + 3])
            heading = before[at + 1][1] if at + 1 < len(before) else None
            logged = heading if heading and "ERROR" in heading.text[:120] else None
            raised.logged_at, raised.logged_by = (logged.own_time, logged.label) if logged else (line.recorded, None)
            chain, gap = True, 0
            if not _CHAIN.search(raised.intro):
                break
        elif spelt := as_frame(line.body):
            if not chain:
                if _NO_LINE_NUMBER in spelt:
                    frame = _with_line_number(line, spelt, reversed(before[:at]))
                else:
                    frame = _with_whole_path(line, before[at + 1 : at + 3])
                raised.frames.insert(0, (number, frame))
                raised.statement = before[at - 1][1].body.strip()[:200] if at else ""
            gap = 0
        elif raised.name in OF_PARSING and raised.frames and not chain and _ends_another(line, before[at + 1 : at + 2]):
            break  # the script's own has no header, and this is of the launch before
        elif line.body.startswith("    │"):  # loguru shows the values of a frame's variables, at any length
            gap = 0
        elif _LISTED.match(line.body):
            continue
        elif (gap := gap + 1) > (30 if line.body.startswith(("│", " ", "-")) else _GAP_LINES):
            break
    is_anonymous = (place.line.rank, place.line.local_rank, place.line.pid) == (None, None, None)
    if is_anonymous and raised.name != "RecursionError" and (frames := _untangled(place)):
        raised.frames, raised.tangled = frames, True
    outermost = raised.frames[0][1].body if raised.frames else ""
    unparsed = raised.start is None and raised.name in OF_PARSING and ", in " not in outermost  # the script itself
    if in_a_cell or is_entry(outermost) or (unparsed and outermost) or raised.is_given_up:
        # Only the line just before can show that this one ended nothing.
        raised.ignored = bool(_IGNORED.search(raised.intro.partition("\n")[0]))
        raised.uncaught = not raised.ignored
    else:
        raised.ignored = bool(_IGNORED.search(raised.intro)) or _OPTIONAL_IMPORT in raised.intro
    raised.ignored |= bool(_CARRIES_ON.search(outermost))
    raised.in_thread = "threading.py" in outermost or raised.intro.startswith(("Exception in thread", "Thread "))
    raised.ignored |= raised.in_thread and any(_REPORTER.search(line.body) for _, line in raised.frames[1:3])
    if raised.frames and not raised.uncaught and raised.name == "BrokenPipeError":  # its threads all print at once
        in_reporter = all(_REPORTER.search(line.body) or "threading.py" in line.body for _, line in raised.frames)
        raised.ignored |= in_reporter and any("Exception in thread" in line.body for _, line in [*before, *above])
    later = [line for _, line in islice(_own(place, place.after(64)), 8)]
    # Python prints the line that warned below a warning's text.
    if _WARNING.search(raised.intro.partition("\n")[0]) and any(line.body.startswith("  ") for line in later[:1]):
        raised.ignored, raised.uncaught = True, False
    raised.sequel = _rest_of_message(place.line, raised, later[:2])
    if raised.name == "AssertionError" and not raised.message:
        raised.sequel = next((line.body.strip()[:200] for _, line in before[:2] if "  assert " in line.body), "")
    if not raised.message and any(_SCRIPTED_LINE in line.body for line in later):
        raised.frames += [pair for pair in _own(place, place.after(8)) if as_frame(pair[1].body)][:1]
    if any(line.body.strip() == _COMPILED_CODE for line in later):
        raised.frames += _compiled_frames(place)
    for line in later:
        if is_header(line.body) or _CHAIN.search(line.body):
            raised.chained = not is_header(line.body)
            break
    return raised


def _untangled(place: LogPosition) -> list[Numbered]:
    """The frames, if other processes were printing the same traceback when this one ended its own.

    Each prints from the outermost frame inwards, so the frames' first appearances are in order.
    """
    firsts: dict[str, Numbered] = {}
    counts = Counter[str]()
    headers = gap = 0
    for number, line in _own(place, place.earlier()):
        if frame := as_frame(line.body):
            firsts[frame], gap = (number, line), 0
            counts[frame] += 1
        elif is_header(line.body):
            headers, gap = headers + 1, 0
        elif not line.body.startswith((" ", "^")):
            gap += 1
            if gap > _GAP_LINES or named_exception(line.body) or _ANY_EXCEPTION.fullmatch(line.body):
                break
    in_order = sorted(firsts, key=lambda frame: firsts[frame][0])
    begin_alike = headers > 1 and any(counts[frame] > 1 for frame in in_order[:1])
    begins_out_of_reach = counts.total() > max(_MOST_FRAMES_OF_ONE, 2 * len(firsts))
    return [firsts[frame] for frame in in_order] if begin_alike or (begins_out_of_reach and headers != 1) else []


def _ends_another(line: Line, above: list[Numbered]) -> bool:
    """It is the last line of a traceback that is not about parsing: an exception, or the message below a `raise`."""
    if other := named_exception(line.body):
        return other.name not in OF_PARSING and _leads(line.body, other.name)
    return any(_RAISE.match(each.body) for _, each in above)


def _with_line_number(frame: Line, spelt: str, below: Iterable[Numbered]) -> Line:
    """Before IPython 8, and so on Colab, only an arrow below the frame gives it. `spelt` is from `as_frame`."""
    listing = takewhile(lambda pair: not as_frame(pair[1].body), below)
    arrow = next(filter(None, (_ARROW.match(line.body) for _, line in listing)), None)
    return structs.replace(frame, body=spelt.replace(_NO_LINE_NUMBER, f", line {arrow[1]}, ")) if arrow else frame


def _with_whole_path(frame: Line, above: list[Numbered]) -> Line:
    """Rich breaks a long path at the edge of its box."""
    if not frame.body.startswith("│ "):
        return frame
    parts = takewhile(bool, (_FULL_ROW.fullmatch(line.body) for _, line in above))
    begun = "".join(reversed([part[1] for part in parts if part]))
    return structs.replace(frame, body=f"│ {begun}{frame.body[2:]}")


def _compiled_frames(place: LogPosition) -> list[Numbered]:
    """The traceback shows the compiler's own frames. It lists those that it was compiling below the message."""
    below = dropwhile(lambda pair: pair[1].body.strip() != _COMPILED_CODE, _own(place, place.after()))
    listed = takewhile(lambda pair: pair[1].body.startswith(" "), islice(below, 1, None))
    return [pair for pair in listed if as_frame(pair[1].body)]


def _rest_of_message(line: Line, raised: Raised, below: list[Line]) -> str:
    """A colon at the end of the name or of the message says that it goes on below."""
    rest = ""
    has_only_a_colon = not raised.message and line.body.endswith(":") and raised.name != "KeyboardInterrupt"
    if has_only_a_colon and below and _may_be_a_message(below[0]):
        rest, below = below[0].body.strip()[:200], below[1:]
    for more in takewhile(_may_go_on, below):
        if (rest or raised.message).endswith(":"):
            rest = f"{rest} {more.body.strip()[:200]}".lstrip()
    return rest


def _may_go_on(line: Line) -> bool:
    """Whether it may be more of an exception's message. A line with a time is a logger's."""
    return bool(_GOES_ON.search(line.body)) and line.own_time is None and not as_frame(line.body)


def _may_be_a_message(line: Line) -> bool:
    """Of an exception with only a colon after its name. The line may as well be of another rank's traceback."""
    of_a_traceback = (
        _SOURCE_LINE.match(line.body) or as_frame(line.body) or is_header(line.body) or _CHAIN.search(line.body)
    )
    return not (of_a_traceback or named_exception(line.body) or line.own_time or _OTHER_OUTPUT.search(line.body))


def crashed_stack(place: LogPosition) -> tuple[str, ...]:
    """From faulthandler's first line: the frames of the thread that crashed, innermost first."""
    bodies = (line.body for _, line in _own(place, place.after()))
    below = islice(dropwhile(lambda body: not body.startswith(_CRASHED_THREAD), bodies), 1, None)
    return _dumped_frames(below)


def main_stack(place: LogPosition) -> tuple[str, ...]:
    """From faulthandler's heading of a thread: its frames, innermost first. None for a side thread or a garbled one."""
    own = (line for _, line in place.later() if line.writer == place.line.writer)
    frames = _dumped_frames(line.body for line in own if line.body.strip())
    if not frames or not is_entry(frames[-1]):
        return ()
    is_garbled = any(frame.count("File ") > 1 for frame in frames) or frames.count(frames[-1]) > 1
    return () if is_garbled else frames


def forward_stack(place: LogPosition) -> tuple[str, ...]:
    """From the warning of autograd's anomaly mode: the frames of the forward call, innermost first."""
    bodies = (line.body for _, line in _own(place, place.after()))
    listed = takewhile(lambda body: body.startswith("  "), bodies)
    return tuple(reversed([body for body in listed if as_frame(body)]))


def is_dumped(body: str) -> bool:
    """Whether faulthandler printed this line, as a part of a stack."""
    return bool(_DUMPED.match(body))


def _dumped_frames(bodies: Iterable[str]) -> tuple[str, ...]:
    return tuple(re.sub(r'(", line \d+) in ', r"\1, in ", body) for body in takewhile(as_frame, bodies))


def unnamed_exception(last_lines: list[Numbered]) -> Raised | None:
    """The one that ends these frames, if its name does not say that it is an exception or is left out.

    SwanLab prints the frames and then the message alone. The statement above that has the exception's name.
    """
    (_, statement), (_, message) = last_lines[-2:]
    frames = [pair for pair in last_lines if as_frame(pair[1].body)]
    if raised := qualified_exception(message.body):
        return structs.replace(raised, frames=frames)
    name = _RAISE.match(statement.body)
    if not name or message.body.startswith(" ") or message.own_time or not message.body.startswith(name[2] or ""):
        return None
    return Raised(name[1], message.body, frames)


def ending(place: LogPosition) -> tuple[Numbered | None, Raised | None]:
    """From a traceback's first line: its last frame and None if it is cut off, else its exception."""
    last: Numbered | None = None
    source = ""
    for number, line in _own(place, place.after()):
        body = line.body
        if as_frame(body):
            last = number, line
        elif not body.startswith(("    ", "│")) and (raised := named_exception(body)):
            return (number, line), raised
        elif last and not body.startswith("   ") and (found := _ANY_EXCEPTION.fullmatch(body)):
            return (number, line), Raised(found[1], found[2] or "")
        elif last and re.match(rf" +raise {re.escape(body.partition(':')[0])}\b", source):  # it has any name
            return (number, line), Raised(*body.partition(": ")[::2])
        source = body
    return last, None
