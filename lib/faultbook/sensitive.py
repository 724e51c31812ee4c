"""Find secrets, user names, hosts and addresses in text.

Python's patterns are slow, so each has a cue that Hyperscan finds, and is tried only around that.
"""

import base64
import ipaddress
import re
import string
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from faultbook.search import ID_BITS, ID_MASK, Search, one_byte_each


class Secret(NamedTuple):
    kind: str
    start: int
    end: int
    certain: bool = False  # it is a secret even if it is an ordinary word
    continued: bool = False  # a later line of the one before


class _Rule(NamedTuple):
    kind: str
    cue: str  # every match holds it, in either case. It has no lookaround, and keep it short: it is compiled each run
    pattern: str  # the last group that matched is the value
    more_lines: int = 0  # how far a match may go beyond the line of its cue


_BEFORE_CUE, _AFTER_CUE = 400, 4400  # in a longer line, a pattern is tried this far on each side

# Secrets that are known by their form or their place

# A token starts a word, or follows an escape that ends in a letter or a digit.
WORD_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-Fa-f]{2})|(?<=\\u00\w\w)|(?<=[\[;]\dm)|(?<=[\[;]\d\dm))"
_QUOTE = r"(?:\\?[\"']|&#x27;|&#39;|&quot;)"
_SHELL_WORD = r"(?:'([^'\n]+)'|\"([^\"\n]+)\"|(\S+))"


def _token(kind: str, cue: str, body: str, more_lines: int = 0) -> _Rule:
    return _Rule(kind, cue, rf"{WORD_START}({body})", more_lines)


# Lengths are minimums, and low ones: a quoted line may have been cut in the middle of a token.
_TOKENS = [
    _token(
        "private key",
        "-----BEGIN ",
        r"-----BEGIN [A-Z ]*PRIVATE KEY(?: BLOCK)?-----(?:(?:\s|\\n)*[A-Za-z0-9+/=]{16,})+"
        r"(?:[\w+/=\s\\]{0,24}-----END [A-Z ]+-----)?",
        more_lines=200,
    ),
    _token(
        "Hugging Face token",
        "hf_|api_org_",
        r"(?:hf|api_org)_(?:oauth_[\w.-]{12,}|[A-Za-z0-9]{24,}|(?=[a-z0-9]*[A-Z])[A-Za-z0-9]{12,})",
    ),
    _token("W&B key", "wandb_v1_|local-", r"wandb_v1_\w{12,}|local-[0-9a-f]{40}"),
    _token("GitHub token", "gh[pousr]_|github_pat_", r"gh[pousr]_[A-Za-z0-9]{12,}|github_pat_\w{12,}"),
    _token("GitLab token", "gl(?:pat|dt|rt|cbt|ptt)-", r"gl(?:pat|dt|rt|cbt|ptt)-[\w-]{12,}"),
    _token("AWS key", "AKIA|ASIA|ABIA|ACCA", r"(?:AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{12,}"),
    _token(
        "Google key", r"AIza|ya29\.|GOCSPX-|1//0", r"AIza[\w-]{20,}|ya29\.[\w.-]{20,}|GOCSPX-[\w-]{12,}|1//0[\w-]{30,}"
    ),
    _token("Slack token", "xox|xapp-", r"xox[abeoprs]-[\w-]{10,}|xapp-\d-[\w-]{10,}"),
    _token(
        "API key",
        "sk-|nvapi-|k_live_|pypi-Ag|npm_|dapi|dckr_pat_",
        r"(?:sk|nvapi)-(?=[\w-]{0,80}[\dA-Z])[\w-]{20,}|[sr]k_live_\w{16,}|pypi-Ag[\w-]{20,}|npm_[A-Za-z0-9]{30,}"
        r"|dapi[0-9a-f]{32}|dckr_pat_[\w-]{12,}",
    ),
    _token(
        "service token",
        r"gsk_|xai-|r8_|rpa_|_v1_|LTAI|hv[sb]\.|tskey-|lsv2_|SG\.|:AA",
        r"(?:gsk_|xai-|r8_|rpa_|do[opr]_v1_|LTAI)[A-Za-z0-9]{20,}|(?:hv[sb]\.|tskey-|lsv2_)[\w-]{24,}"
        r"|SG\.[\w-]{22}\.[\w-]{12,}|(?<=\d{8}:)AA[\w-]{30,}",
    ),
    _token("JSON web token", r"\.eyJ", r"eyJ[\w-]{8,}\.eyJ[\w-]{8,}(?:\.[\w-]*)?"),
    # At their whole length these need no word's start, which a progress bar's last character can hide.
    _Rule("Hugging Face token", "hf_", r"(hf_[A-Za-z0-9]{34,})"),
    _Rule("GitHub token", "gh[pousr]_", r"(gh[pousr]_[A-Za-z0-9]{36,})"),
    # A W&B key is 40 hex digits, as a commit is, so only the words before it tell.
    _Rule(
        "W&B key",
        "wandb|w&b",
        r"(?im)(?:wandb|w&b)(?:(?!commit|sha\b).){0,60}?(?<![\w/])"
        r"([0-9a-f]{40}\b|(?<!-)(?<!run )[0-9a-f]{12,}(?=(?:[ \"'\\│|]|</span>)*$))",
    ),
]
# The end of a prompt's line, and the answer: on that line, or alone on the next.
_ANSWER = r": *(?:\n *(?=\S{16,} *$))?([^\s\"'<]+) *(?:$|(?=<|[\"']\W*$))"
_IN_PLACE = [
    _Rule("URL password", "://", r"://[^\s/:]{0,200}:([^\s/]{1,300})@(?!sha256:)"),
    _Rule("URL password", "://", r"://[^\s/:\[]{0,200}:(?!\d{1,5}/)([^\s\"'@]{1,300})@(?!sha256:)"),
    _Rule("URL password", "://", r"://([\w.~%-]{20,300})@"),
    # The same two, in a line that was cut before the `@`.
    _Rule("URL password", "://", r"://(?<!docker://)[\w.@-]{0,200}:(?!\d{1,5}\b)([^\s\"'@]{4,300})\Z"),
    _Rule("URL password", "://", r"://((?=[a-z]*[A-Z\d])[A-Za-z\d]{16,300})\Z"),
    _Rule(
        "URL signature",
        "(?:signature|credential|token|key|sig|auth|jwt)(?:=|%3D)",
        r"(?i)(?:[?&;]|^(?![\w-]*key=)|\\u0026|%26|%3F)(?:[\w-]{0,30}(?:signature|credential|token|key)|sig|auth|jwt)"
        r"(?:=|%3D)([^\s&;\"'<>`]+)",
    ),
    _Rule(
        "URL password",
        "(?:password|passwd|pwd|secret|pass)=",
        r"(?i)[?&][\w-]{0,30}(?:passw(?:or)?d|pwd|secret|(?<![a-z])pass)=([^\s&\"'<>`]+)",
    ),
    _Rule("URL signature", "hooks", r"(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/([\w/-]+)"),
    _Rule(
        "authorization header",
        "authorization",
        rf"(?i)authorization{_QUOTE}?\s?[:=]\s?{_QUOTE}?(?:\w+ )?([\w.~+/=-]{{8,}})",
    ),
    _Rule("authorization header", "Bearer ", r"\bBearer ([\w.~+/=-]{16,})"),
    _Rule("cookie", "cookie", rf"(?i)\bcookie{_QUOTE}?: ?{_QUOTE}?((?:[\w.-]+=[^\s;\"'<]+; )*[\w.-]+=[^\s;\"'<]+)"),
    _Rule("password", "login|sshpass", rf"(?:\blogin\b[^\n|&;]{{0,80}}? -p|sshpass -p) ?{_SHELL_WORD}"),
    _Rule("password", "password-stdin", rf"\b(?:echo|printf)(?: -n)? {_SHELL_WORD} *\|[^\n|]{{0,200}}--password-stdin"),
    _Rule(
        "password", r"login\(", rf"\blogin\((?:[^()\n]{{0,80}}?, ?)??(?:key ?= ?)?{_QUOTE}([\w.+/-]{{12,200}}){_QUOTE}"
    ),
    _Rule("password", "machine ", rf"\bmachine \S+\s+login \S+\s+password {_SHELL_WORD}", more_lines=2),
    _Rule(
        "password",
        "curl",
        r"\bcurl\b[^\n|&;]{0,200}? (?:-u ?|--user[ =])(?:'[^':]+:([^'\n]+)'|\"[^\":]+:([^\"\n]+)\"|[^\s:]+:(\S+))",
    ),
    _Rule("password", "mysql", rf"\bmysql\w* [^\n|&;]{{0,200}}?(?<= )-p{_SHELL_WORD}"),
    _Rule("password", r"auth ?=|Auth\(", rf"(?:\bauth ?= ?|Auth)\({_QUOTE}[^\s,]+, ?{_QUOTE}(.{{1,200}}?){_QUOTE}\)"),
    # Typed at a prompt: of `aws configure`, git and sudo; of `wandb login`, `huggingface-cli login` and ssh.
    _Rule(
        "typed secret",
        r"(?:key|key id|token|secret|password|passphrase) (?:[\[(]|for )",
        r"(?im)\b(?:(?:(?:access|api|secret) key(?: id)?|(?:session|access|api) token|secret|password|passphrase)"
        rf" (?:\[[^\]\n]{{0,60}}\]|\([^)\n]{{0,60}}\))|pass(?:word|phrase) for (?:user |key )?\S{{1,200}}){_ANSWER}",
        more_lines=1,
    ),
    _Rule(
        "typed secret",
        "enter |paste |type ",
        r"(?im)\b(?:enter|paste|(?:re)?type) (?:[\w&'-]+ ){0,4}"
        r"(?:(?:api|access|secret)[ _]?key|token|password|passphrase)"
        rf"\b[^\n]{{0,120}}?{_ANSWER}",
        more_lines=1,
    ),
    _Rule(
        "e-mail address", "@[a-z]", r"(?<![\w.+:/-])(?!git@)([\w.+-]{1,64}@[A-Za-z][\w-]*(?:\.[\w-]+)*\.[A-Za-z]{2,})\b"
    ),
]

# Secrets that are known by their name

_SECRET_WORD = (
    r"(?i:token|secret|passw(?:or)?d|passphrase|credentials?|authkey|connection[_-]?string"
    r"|(?:api|access|secret|private|account|auth|license|wandb|client|storage|encryption|subscription|app)[_.-]?key"
    r"(?:[_-]?id)?)"
)
# The secret word ends the name, so `tokenizer` and `max_tokens` stay; an upper-case variable may go on after it.
_NAME = rf"(?:{_SECRET_WORD}|(?<=[A-Z]_)(?:KEY|PASS|PWD|PAT|AUTH|SAS|DSN|PSK))(?:_\d+|(?<=[A-Z])(?:_[A-Z0-9]+)+)?\Z"
_NAME_CUE = (
    "(?:token|secret|password|passwd|passphrase|credentials?|key|keyid|string|pass|pwd|auth|_pat|_sas|_dsn|_psk)"
    "(?:[^a-z_]|_(?-i:[^a-z])|_id|_value|_data)"
)
_NAME_CHARACTERS = string.ascii_letters + string.digits + "_.-"
_MODEL_TOKEN = (
    r"(?i)(?:^|[_.-])(?:pad|eos|bos|unk|sep|cls|mask|eot|start|stop|end|per|first|last|special|image|video|audio)"
    r"[_-]?token$|_(?:ID|FILE|PATH|DIR|URL|SOCK|LIMIT|COUNT|LENGTH|SIZE)$(?<!KEY_ID)"
)
_NOT_A_SECRET = (
    r"(?i:true|false|none|null|yes|no|not|please|invalid|expired|missing|required|str)|[*·•]+|\[REDACTED.*"
    r"|\$\{\w+\}?|\$(?:[A-Z_][A-Z_\d]*|[a-z_]+|\d)|os\.(?:environ|getenv).*|tensor\(.*|=.*|<.*>|\{.*\}|[<{]\D*"
)
# A quote inside a word, or a `<` that opens no tag, is part of a password.
_BARE = r"(?:[^\s\"'<`]|(?<=\w)[\"'](?=\w)|<(?!/|[a-z]+[ >/]))*[^\s\"'<`,;)\]}\\]"
_VALUE = (
    rf"(?m)(?:b|Secret\w*\()?(?P<quote>\"\"\"|{_QUOTE})(?!(?P=quote))((?:\\.|[^\\\n]|\\$){{1,4096}}?)(?:(?P=quote)|$)"
    rf"|({_BARE})"
)
# What stands before a name, and what stands between it and its value.
_NAMED = [
    ("", rf"{_QUOTE}?\]?(?:(?:: str)?[ \t]{{0,40}}(?:=>|[=:])[ \t]{{0,40}}| \.{{3,80}} )"),
    (r"(?<![\w-])--", rf"(?: +|{_QUOTE}, ?)(?!{_QUOTE}?-)"),
    (r"(?:%env|%set_env|setenv|configure set|\bENV) +", " +"),
    # A pair, as `os.environ.items()` prints it and `setdefault` takes it.
    (
        rf"(?:[(\[]\s*b?){_QUOTE}",
        rf"{_QUOTE},\s*(?=b?{_QUOTE}[^\n]{{0,4096}}?{_QUOTE},?\s*[)\]])(?!{_QUOTE}[^\n\"']*{_QUOTE}, ?[\"'])",
    ),
    (
        rf"\b(?i:name|key){_QUOTE}?[:=] ?{_QUOTE}?",
        rf"{_QUOTE}?,?\s+{_QUOTE}?(?i:value){_QUOTE}?[:=] ?",
    ),  # Kubernetes, ECS
    ("<name>", r"</name>\s*<value>"),  # Hadoop
    ("<", r">(?=[^<\n]+</)"),
]
_IN_TABLE = r" *[│┃|] +(?=\S[^│┃|\n]*[│┃|])|</t[dh]>\s*<td[^>]*>|(?:\t| {2,})(?=\S+ *(?:\n|\Z))"
# A password may hold spaces, so it lasts until the line ends or something else clearly begins.
_MAY_HOLD_SPACES = r"(?i)pass|pwd|secret(?![_.-]?access)"
_LATER_WORDS = (
    r"(?:(?:\\? ){1,2}(?![-#|&(\[{/]|\./|[\w.-]+[=:]|\S+\.(?:py|sh)\b"
    rf"|(?:python[\d.]*|torchrun|srun|sbatch|mpirun|accelerate|deepspeed|bash|sh|docker|exec)\s)(?:{_BARE})){{1,24}}"
)
_YAML_BLOCK = r"(?m)(?:[>|][\d+-]{0,2})? *(?:#.*)?$"
# Names that only hint at a secret, or stand apart from it, count if the value looks random.
_HINT = (
    r"(?i)(?:token|secret|passw(?:or)?d|passphrase|credentials?|\b(?:auth|pwd)|^key|[_-](?:auth|pass|pwd)"
    r"|(?<!cache)(?<!object)(?<!run)[_-]key|(?:api|access|secret) ?key)(?:[_-](?:value|data))?\Z"
)
_AFTER_HINT = (
    rf"(?i: provided| is)?(?:[ \t=:>,|│(\]]|{_QUOTE}|</t[dh]>\s*<td>|\bvalue\b){{1,80}}(?![/.])([\w+/.~-]{{10,}}=*)"
)

# Secrets that a terminal, Rich or an author wrapped

_MARGIN = r"(?:[ \t\"'\\│|\ue002]|\+(?=\s)|&quot;|&#39;|&#x27;|</?(?:span|code|pre)[^<>]{0,200}>){0,200}"
_WRAP = rf"{_MARGIN}(?:\n|<br ?/?>)(?:\[\w+\]: ?)?{_MARGIN}([\w+/.-]*[\w+/]=*)"
_WRAP_CUE = r"\n(?:[ \t\"'?|]|</?span[^>\n]*>)*[\w+/-]{16}"
_WHOLE_TOKEN = r"hf_[A-Za-z\d]{34}|gh[pousr]_[A-Za-z\d]{36}|A[KS]IA[A-Z\d]{16}|AIza[\w-]{35}|[A-Za-z\d+/]{40}"
_WORDS = r"(?:[A-Z]?[a-z]{2,}(?![a-z])|[A-Z]{2,}(?![A-Z])|[_./-]|\d+(?![\dA-Za-z]))+|[\dTZ./-]+"

# Users

_USER = r"(\w[\w.@-]*\w)"
_HOMES = r"/(?:home\d*|homes|[Uu]sers|Users?)/"
_USERS = [
    # Large sites put a letter, a number, a domain or `users` between the home and the name.
    _Rule(
        "user",
        "/home|/users?/",
        rf"{_HOMES}(?:(?:([a-z])(?=/\1)|\d+|(?!USER/)[A-Z]{{2,}})/(?=[\w.-]+/)|users/)?{_USER}",
    ),
    _Rule("user", "/home", r"/home\d*/[\w.-]+/([a-z])/(?=\1)" + _USER),  # a site's name, then the initial
    _Rule("user", "/home-|/u/|~[a-z]", rf"(?:/home-|(?<![\w.])/u/|(?<![^\s\"'=:])~(?=[a-z][\w.-]*/)){_USER}"),
    _Rule("user", r"\\Users\\", rf"\b[A-Z]:\\{{1,2}}Users\\{{1,2}}{_USER}"),
    _Rule(
        "user",
        r"(?:USER|USERNAME|LOGNAME)\W",
        r"(?m)\b(?:SLURM_JOB_|SUDO_|JUPYTERHUB_|NB_|PBS_O_|SGE_O_)?(?:USER|USERNAME|LOGNAME)"
        # In a chat template, `USER:` comes before a sentence.
        rf"(?:(?:{_QUOTE}\]?)? *= *|{_QUOTE}[:,] ?(?={_QUOTE})| *[:│|] +(?=[a-z]\S* *(?:$|[│|])))"
        rf"{_QUOTE}?([A-Za-z][\w.-]*\w)(?![\w(-]|\.\w)",
    ),
    _Rule(
        "user",
        r"HOME\W",
        rf"\b(?:PBS_O_)?HOME(?:{_QUOTE}?\]? *[=:] *|{_QUOTE}, ?){_QUOTE}?"
        rf"(?:/[\w.@-]+)+?/{_USER}(?:/home)?/?(?![\w./@-])",
    ),
    _Rule("user", "uid=|UserId=", r"\buid=\d+\(([\w.-]+)\)|\bUserId=([\w.-]+)\(\d+\)"),  # id and scontrol
    _Rule("user", "torchinductor_|pytest-of-", r"/(?:torchinductor_|pytest-of-)([A-Za-z][\w.-]*\w)"),
    _Rule("user", "logged in as", r"wandb: Currently logged in as: ([\w.-]*\w)"),
    _Rule("user", "@[a-z]", r"(?m)(?:^|\) |\[)([a-z][\w.-]*\w)@[\w.-]+(?::[~/]\S*[$#]| [^\s\]]+\][$#])"),  # a prompt
    # What follows `/user/` is as often a folder of someone who is called `user`.
    _Rule("doubtful user", "/user/", rf"(?<!/home)(?<!/homes)(?<!/[Uu]sers)/user/{_USER}"),
]
# Accounts that name no person, and folders. The evidence needs these words elsewhere, as in /dev/shm.
_NOBODY = frozenset(
    """
    admin administrator aiscuser appuser azureuser centos default docker ec2-user guest hadoop jovyan jupyter ma-user
    myuser name nobody none null root runner sagemaker-user true false ubuntu unknown user username vscode your you
    accelerate anaconda conda cuda deepspeed huggingface lightning linuxbrew mambaforge megatron micromamba miniconda
    miniforge nccl nemo nvidia python pytorch ray slurm torch transformers triton vllm wandb
    app archive backup bin build cache checkpoint ckpt cluster code config container data dataset desktop dev document
    download env etc example exp experiment file git github gpu home include info job lib list local log login main
    model mount node notebook opt out output package pkg profile program project public repo research result run sbin
    scratch script server service setting share shared site software source src storage sw task temp test tmp tool
    train trainer training venv work workdir worker workspace
    """.split()  # noqa: SIM905
)

# Hosts

_HOST = r"([A-Za-z][\w.-]{0,200}\w)"
_LISTED = r"([A-Za-z][\w.:,\[\]-]{0,4000}[\w\]])"  # as in `a:8,b:8` and `node[01-04],login`
_HOSTS = [
    _Rule("host", r"\d \[\d+\] ", rf"(?<![\w.-]){_HOST}:\d+:\d+ \[\d+\] "),  # NCCL's prefix
    _Rule("host", r"<\d", rf"\b(?:peer|to|from|with|on|Peer|addr|address):? {_HOST}<\d+>"),  # NCCL's sockets
    _Rule("host", " device ", rf"\bPid +\d+ on +{_HOST} device "),  # nccl-tests
    _Rule("host", "host +: ", rf"\bhost +: {_HOST}"),  # torchrun
    _Rule("host", "The node '", rf"The node '{_HOST}_\d+_\d+'"),
    _Rule("host", r" \([a-z]", rf"(?:connect to|addresses of) \({_HOST}, \d+\)"),
    _Rule("host", r"\]:\d", rf"\[{_HOST}\]:\d+"),
    _Rule("host", "tcp://", rf"tcp://{_HOST}:\d"),
    _Rule("host", "srun: error: ", rf"srun: error: {_HOST}: tasks? \d"),
    _Rule("host", "Nodes? ", rf"(?:Node failure on|srun: (?:error: )?Nodes?) (?!failure)(?=\S*\d){_LISTED}"),
    _Rule("host", "--exclude|--nodelist", rf"--(?:exclude|nodelist)[= ]{_QUOTE}?(?=\S*\d){_LISTED}"),
    _Rule("host", " kernel: ", rf"\d\d:\d\d:\d\d\S* {_HOST} kernel: "),  # syslog
    _Rule("host", r"\d\]: ", rf"(?m)^(?:\w{{3}} [ \d]\d |[\d-]{{10}}T)\d\d:\d\d:\d\d\S* {_HOST} [\w.-]+\[\d+\]: "),
    _Rule(
        "host", " pytorch | node ", r"(?m)^([a-z][\w.-]*-(?:master|worker|launcher|node)-[a-z\d-]+) (?:pytorch|node) "
    ),
    _Rule("host", "slurmstepd-", rf"slurmstepd-{_HOST}:"),
    _Rule("host", r"\*\*\* ", rf"\*\*\* (?:STEP|JOB) \S+ (?:STEPD TERMINATED )?ON {_HOST}"),
    _Rule("host", "on node |Local host:", rf"(?:with PID \d+ on node|Local host:) +{_HOST}"),  # mpirun
    _Rule("host", r":\d+\] ", r"\[([A-Za-z][\w.-]{0,200}\w):\d{3,7}\] (?:\*\*\*|\[ ?\d|Signal|\d+ more|PMIX|OPAL)"),
    _Rule("host", " slots=", rf"{_HOST} slots=\d"),  # a hostfile
    _Rule("host", "pdsh@", rf"pdsh@{_HOST}"),
    _Rule("host", "pdsh@", rf"pdsh@[\w.-]+: {_HOST}: "),
    _Rule("host", "pdsh ", rf"\bpdsh [^\n]{{0,80}}?-w {_LISTED}"),
    _Rule("host", "following workers: ", rf"following workers: {_LISTED}"),  # DeepSpeed
    _Rule("host", r": (?:\[20|\[rank|Traceback)", r"(?m)^([a-z][a-z.-]*\d[\w.-]*): (?:\[20|\[rank|Traceback)"),  # pdsh
    _Rule("host", r"\[from |\[pod/", rf"\[(?:from |pod/)(?=[a-z_.-]*\d){_HOST}[\]/]"),
    _Rule(
        "host",
        "to host |resolve hostname |Permanently added",
        rf"(?:connect to host |resolve hostname |ly added '){_HOST}",
    ),
    _Rule("host", "@[a-z]", rf"\w@{_HOST}(?::[~/]\S*[$#]| [^\s\]]+\][$#])"),  # a prompt
    _Rule(
        "host",
        "master.addr|hostname|rdzv.endpoint|NODENAME|SUBMIT_HOST|BatchHost|process_ip",
        r"(?i:(?:master[_-]addr|hostname|rdzv[_-]endpoint|nodename|submit_host|batchhost|main_process_ip)"
        rf"(?:{_QUOTE}?\]? *[=:] ?|{_QUOTE}, ?(?=[\"']))|--(?:master[_-]addr|rdzv[_-]endpoint|main_process_ip) )"
        rf"{_QUOTE}?{_HOST}(?![\w.(-])",
    ),
    _Rule("host", "nodelist|--host", rf"(?i:nodelist{_QUOTE}? ?[=:] ?|--nodelist |--hosts?[ =]){_QUOTE}?{_LISTED}"),
    _Rule("host", r"ip-\d", r"(?<![\w.-])(ip(?:-\d{1,3}){4})\b"),  # EC2, where the name is the address
    _Rule(
        "host",
        r"\.(?:internal|local|corp|lan|svc)\W",
        r"(?<![\w.-])((?:[\w-]+\.){1,8}(?:internal|local|corp|lan|svc))\b(?![.\w(])",
    ),
    # DeepSpeed's launcher prints which GPUs each host has, and passes that on in base64.
    _Rule("hosts as keys", "WORLD INFO DICT|global_rank_mapping", r"(?:INFO DICT: |rank_mapping=[^{\n]*)(\{[^}\n]*)"),
    _Rule("world info", "world_info", rf"world_info(?:[= ]|{_QUOTE}, ?){_QUOTE}?(ey[\w+/-]+=*)"),
    _Rule("host list", r"[\w-]\[\d+[,-]", r"(?<![\w.-])([A-Za-z][\w-]{0,60}\[\d[\d,-]{0,400}\])"),  # node[01-04,07]
    _Rule(
        "address", r"\d\.\d{1,3}\.\d{1,3}\.\d", r"(?<![\w.+])(?<!==)(?<!ersion )(\d{1,3}(?:\.\d{1,3}){3})(?!\w|\.\d)"
    ),
    _Rule(
        "address",
        r"::[\da-f]{1,4}\W|(?::[\da-f]{1,4}){4}",
        r"(?<![\w:])((?:[0-9a-fA-F]{0,4}:){2,7}[0-9a-fA-F]{1,4})(?![\w.])",
    ),
]
_KEY = rf"{_QUOTE}([\w.-]+)(?:{_QUOTE}: ?\[|$)"

_RULES = {
    "secrets": [*_TOKENS, *_IN_PLACE, _Rule("name", _NAME_CUE, ""), _Rule("wrap", _WRAP_CUE, "")],
    "users": _USERS,
    "hosts": _HOSTS,
}
_compiled = cache(re.compile)  # on first use: most texts need few of them


@cache
def _cues(group: str) -> Search:
    return Search([f"(?i){rule.cue}" for rule in _RULES[group]])


def _cued(group: str, text: str) -> Iterator[tuple[_Rule, list[int]]]:
    """The rules whose cue the text holds, each with where the cue ends."""
    ends = defaultdict[int, list[int]](list)
    for hit in _cues(group).hits(one_byte_each(text) + b"\n"):
        ends[hit & ID_MASK].append(min(hit >> ID_BITS, len(text)))
    return ((_RULES[group][at], ends[at]) for at in sorted(ends))


def _values(rule: _Rule, text: str, ends: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Where the rule's pattern finds a value, in the lines of its cues."""
    windows: list[list[int]] = []
    for end in ends:
        earliest, stop = max(0, end - _BEFORE_CUE), end - 1
        start = text.rfind("\n", earliest, end - 1) + 1 or earliest
        for _ in range(1 + rule.more_lines):
            stop = text.find("\n", stop, stop + _AFTER_CUE) + 1 or min(stop + _AFTER_CUE, len(text))
        if windows and start <= windows[-1][1]:
            windows[-1][1] = stop
        else:
            windows.append([start, stop])
    pattern = _compiled(rule.pattern)
    return (match.span(match.lastindex or 0) for window in windows for match in pattern.finditer(text, *window))


@lru_cache(maxsize=4096)
def names_a_secret(name: str) -> bool:
    return bool(
        _compiled(_NAME).search(name)
        and _compiled(r"[\w.-]+").fullmatch(name)
        and not _compiled(_MODEL_TOKEN).search(name)
    )


def is_secret(name: str, value: str) -> bool:
    """Whether a variable, flag or key of this name holds a secret, given this value."""
    if not names_a_secret(name) or not value or _compiled(_NOT_A_SECRET).fullmatch(value):
        return False
    if "token" in name.lower() and _compiled(r"[\d.]{1,12}(?:e[+-]\d+)?").fullmatch(value):
        return False  # a count, an id or a rate
    # "Unexpected token: end" is no secret, but a password can be anything.
    return name.lower() != "token" or len(value) >= 8


def is_surely_secret(name: str) -> bool:
    """`SORT_KEY` and `next_token` are given the benefit of the doubt, but their values are words like any other."""
    return bool(_compiled(r"(?i:passw|passphrase|secret|(?:api|access)[_-]?key)|_(?:PASS|PWD|TOKEN)\b").search(name))


def looks_random(value: str) -> bool:
    """Words, paths and class names seldom change between digits, capitals and small letters."""
    changes = len(re.findall(r"(?=[a-z][A-Z]|[A-Za-z]\d|\d[A-Za-z])", value))
    mixed = (run for run in re.findall(r"[A-Za-z\d]{16,}", value) if not (run.isalpha() or run.isdigit()))
    return changes >= len(value) / 4 or any(mixed)


def _yaml_block(text: str, name_at: int, end: int) -> Iterator[tuple[int, int]]:
    """The lines after `end` that are indented further than the name. A launcher's prefix may begin each."""
    line_start = text.rfind("\n", 0, name_at) + 1
    before = text[line_start:name_at]
    has_prefix = bool(before.strip(" -"))
    for _ in range(200):
        start = end + 1
        end = text.find("\n", start) if "\n" in text[start : start + _AFTER_CUE] else len(text)
        line = text[start:end]
        indent = (
            0
            if has_prefix and line.startswith(" ") and line[: len(before)].strip()[:1] != before.strip()[:1]
            else len(before)
        )
        if start >= len(text) or (line.strip() and not line[indent:].startswith(" ")):
            return
        if value := line[indent:].strip():
            yield start + line.index(value, indent), start + line.rindex(value) + len(value)


def _value_of(name: str, text: str, name_at: int, at: int) -> list[Secret]:
    """The value that begins at `at`, if it is a secret."""
    if (block := _compiled(_YAML_BLOCK).match(text, at)) and text[name_at:at].rstrip().endswith(":"):
        column = max(name_at, text.rfind("\n", name_at, at) + 1 and text.rfind("value", name_at, at))
        lines = list(_yaml_block(text, column, block.end()))
        # Without `>` or `|`, what follows may be a mapping, a list or a traceback.
        if block[0].startswith((">", "|")) or (len(lines) == 1 and re.fullmatch(r"[^\s:]+", text[slice(*lines[0])])):
            lines = [span for span in lines if is_secret(name, text[slice(*span)])]
            return [Secret("named secret", *span, True, number > 0) for number, span in enumerate(lines)]
        return []
    value = _compiled(_VALUE).match(text, at)
    if not value or not is_secret(name, value[value.lastindex or 0]):
        return []
    start, end = value.span(value.lastindex or 0)
    is_prose = not value["quote"] and name.isalpha() and ":" in text[name_at:at]
    found = [Secret("named secret", start, end, is_surely_secret(name) and not is_prose)]
    if (
        not value["quote"]
        and _compiled(_MAY_HOLD_SPACES).search(name)
        and (more := _compiled(_LATER_WORDS).match(text, end))
    ):
        found.append(Secret("named secret", start, more.end()))
    return found


def _named(text: str, cue_end: int) -> Iterator[Secret]:
    """The secret after the name whose cue ends here."""
    before = text[max(0, cue_end - 80) : cue_end - 1]
    start = cue_end - 1 - (len(before) - len(before.rstrip(_NAME_CHARACTERS)))
    run = _compiled(r"-*([\w.-]{0,160})").match(text, start)
    start, end = run.span(1)  # type: ignore[union-attr]
    name, before = text[start:end], text[max(0, start - 40) : start]
    if names_a_secret(name) and not before.endswith(("?", "&")):  # a URL's query has its own rules
        forms = [*_NAMED, ("", _IN_TABLE)] if name.isupper() and "_" in name else _NAMED
        for opening, between in forms:
            gap = _compiled(between).match(text, end)
            if gap and (not opening or _compiled(opening + r"\Z").search(before)):
                found = _value_of(name, text, start, gap.end())
                # `['HF_TOKEN', 'WANDB_API_KEY']` is a list of names.
                yield from (s for s in found if not (opening and _is_variable(text[s.start : s.end])))
    value = _compiled(_AFTER_HINT).match(text, end)
    if value and _compiled(_HINT).search(text, max(0, end - 24), end) and looks_random(value[1]):
        yield Secret("named secret", *value.span(1))


def _is_variable(value: str) -> bool:
    return bool(_compiled(r"[A-Z]+(?:_[A-Z]+)+").fullmatch(value))


def _continues(token: str, rest: str) -> bool:
    """Whether the word that begins a line is the rest of the token that ended the line before."""
    whole = _compiled(_WHOLE_TOKEN)
    if whole.fullmatch(token + rest) and not whole.fullmatch(token):
        return not _compiled("[A-Z][a-z]{5,}").fullmatch(rest)
    return len(rest) >= 6 and not _compiled(_WORDS).fullmatch(rest)


def _wrapped_rest(text: str, kind: str, token: str, end: int) -> Iterator[Secret]:
    while (rest := _compiled(_WRAP).match(text, end)) and _continues(token, rest[1]):
        yield Secret(kind, *rest.span(1), continued=True)
        token, end = token + rest[1], rest.end()


def _wrapped_early(text: str, cue_end: int) -> Iterator[Secret]:
    """A secret that was wrapped so near its start that neither line shows it."""
    newline = text.rfind("\n", 0, cue_end)
    start = text.rfind("\n", max(0, newline - 200), newline) + 1 or max(0, newline - 200)
    line = text[start:newline].removesuffix("</span>").rstrip(" \t\"'\\│|+")
    rest = _compiled(_WRAP).match(text, start + len(line))
    if not line or not rest or _compiled(_WORDS).fullmatch(rest[1]):
        return
    joined = line + rest[1]
    for secret in secrets(joined):
        if secret.start < len(line) < secret.end:
            yield Secret(secret.kind, start + secret.start, start + len(line))
            yield Secret(secret.kind, *rest.span(1), continued=True)
            yield from _wrapped_rest(text, secret.kind, joined[secret.start :], rest.end())
        elif secret.start == len(line) and looks_random(rest[1]):  # the line ended between the name and the value
            yield Secret(secret.kind, *rest.span(1))


def secrets(text: str) -> Iterator[Secret]:
    """They may overlap."""
    for rule, ends in _cued("secrets", text):
        if rule.kind == "wrap":
            yield from (secret for end in ends for secret in _wrapped_early(text, end))
            continue
        if rule.kind == "name":
            found = (secret for end in ends for secret in _named(text, end))
        else:
            spans = (span for span in _values(rule, text, ends) if not _compiled(_NOT_A_SECRET).fullmatch(text, *span))
            found = (Secret(rule.kind, *span) for span in spans)
        for secret in found:
            yield secret
            token = text[secret.start : secret.end]
            if len(token) >= 8 and " " not in token and "@" not in token:
                yield from _wrapped_rest(text, secret.kind, token, secret.end)


def _found(group: str, text: str) -> Iterator[tuple[str, str]]:
    for rule, ends in _cued(group, text):
        yield from ((rule.kind, value) for value in {text[start:end] for start, end in _values(rule, text, ends)})


def is_person(name: str) -> bool:
    word = name.lower().rstrip("0123456789") if name.lower().startswith(("ana", "mini", "python")) else name.lower()
    return len(name) > 1 and not name.isdigit() and _NOBODY.isdisjoint({word, word.removesuffix("s")})


def users(text: str) -> Iterator[tuple[str, bool]]:
    """Each with whether it is surely a user's name."""
    return ((name, kind == "user") for kind, name in _found("users", text) if is_person(name))


def world_info(encoded: str) -> str:
    """The JSON in DeepSpeed's `--world_info`, or as much of it as a cut line holds."""
    whole = encoded.rstrip("=")
    return base64.urlsafe_b64decode(whole[: len(whole) - (len(whole) % 4 == 1)] + "==").decode(errors="replace")


def is_address(candidate: str) -> bool:
    """Not loopback or the wildcard, which tell a reader what went wrong, and identify nobody."""
    try:
        address = ipaddress.ip_address(candidate)
    except ValueError:
        return False
    return not (address.is_loopback or address.is_unspecified) and any(map(str.isdigit, candidate))


def places(text: str) -> Iterator[tuple[str, str]]:
    """Pairs of a kind and a value. The kinds are `host`, `address`, `host list` and `world info`."""
    for kind, value in _found("hosts", text):
        if kind in ("hosts as keys", "world info"):
            yield from (("host", key) for key in _compiled(_KEY).findall(value if "{" in value else world_info(value)))
        if kind == "host":
            yield from (
                ("host", name) for name in _compiled(r"(?:^|,)([A-Za-z][\w.-]*(?:\[[\d,-]+\])?)").findall(value)
            )
        elif kind in ("host list", "world info") or (kind == "address" and is_address(value)):
            yield kind, value
