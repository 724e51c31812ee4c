import base64
import json
import re
import shutil

import faultbook
import nbformat
import pytest
from faultbook.records.checks import Check
from faultbook.reports.redaction import redacted
from faultbook.views import blocks, html
from logs import steps, traceback
from nbformat import v4
from support import assert_refused, cli

# Put together here, so that no scanner takes this file for a leak.
BODY = "Zq3Xv9Lm2Kp7Rt5Wb8Nc4Hd6Jf1Gs0YaUe"
HEX = "0123456789abcdef" * 2 + "01234567"
SECRETS = [
    ("login with {}.", f"hf_{BODY}"),
    ("cut short {}...", f"hf_{BODY[:14]}"),
    ("remote: {}", f"ghp_{BODY}ab"),
    ("{}", f"github_pat_11A{BODY}_{BODY}"),
    ("wandb: Appending key {} to netrc", HEX),
    ("wandb login --relogin {}", HEX),
    ("id {} used", "AKIA" + "Q3XV9LM2KP7RT5WB"),
    ("key {}", f"AIza{BODY}x"),
    ("OpenAI {}", f"sk-proj-{BODY}"),
    ("jwt {}", f"eyJ{BODY}.eyJ{BODY}.{BODY}"),
    ("-----BEGIN RSA PRIVATE" + " KEY-----\n{}\n-----END RSA PRIVATE KEY-----", BODY * 2),
    ("postgres://trainer:{}@db:5432/x", "p@ss!w0rd"),
    ("https://{}@example.org/repo.git", BODY),
    ("https://a.example.org/c?sv=2024&sig={}&se=1", f"{BODY}%2B%3D"),
    ("https://b.example.org/k?X-Amz-Signature={}", HEX),
    ("Authorization: Bearer {}", BODY),
    ("headers={{'Authorization': 'Basic {}'}}", BODY + "=="),
    ("AWS_SECRET_ACCESS_KEY={} python", f"{BODY}/+x"),
    ("export MY_SERVICE_KEY='{}'", "two words"),
    ("DB_PASSWORD_PROD={}", "a$b&c,d"),
    ("\x1b[33mHF_TOKEN\x1b[0m={}", "plainvalue"),
    ("os.environ['WANDB_API_KEY'] = \"{}\"", "short"),
    ("train.py --hub_token {} --lr 1", "abc123"),
    ("train.py --api-key={}", "abc123"),
    ("['train.py', '--password', '{}', '--lr']", "hunter2"),
    ('{{"client_secret": "{}"}}', "hunter2"),
    ('{{\\"password\\": \\"{}\\"}}', "hunter2"),
    ("  hub_token ................ {}", "abc123"),
    ("AccountName=x;AccountKey={};Endpoint=y", BODY + "=="),
    ("docker login -u me -p {}", "hunter2"),
    ('File "/home/{}/train.py"', "adalove"),
    ("/Users/{0}/x and /scratch/{0}/y", "ada.l"),
    ("C:\\Users\\{}\\train.py", "adalove"),
    ("logged in as {}", "ada@example.org"),
    ("a%20{}", f"ghp_{BODY[:14]}"),
    ("'a\\t{}'", f"hf_{BODY[:14]}"),
    ("9it/s\r{}", f"hf_{BODY}"),
    *(("with {}", prefix + BODY) for prefix in ("gsk_", "xai-", "r8_", "hvs.", "tskey-auth-", "1//0")),
    ("s3://id:{}@bucket/x", "ab/cd+ef"),
    ("https://ada@corp:{}@host/x", "hunter2"),
    ("cut at postgres://bob:{}", "hunte"),
    ("cut at https://{}", BODY[:18]),
    ("cut at wandb login {}", HEX[:20]),
    ("jdbc:mysql://h/db?user=a&password={}&b=1", "hunter2"),
    ("https://h/t?client_secret={}", "hunter2"),
    ("https://h/c?sv=1\\u0026sig={}", "abc123"),
    ("https://h/?u=c%3Fsv%3D1%26sig%3D{}", "abc123"),
    ("Cookie: a=1; session={}", "abc123"),
    *(("PASSWORD={} next", value) for value in ("ab'cd9", "ab<Cd9", "<ab9", "{ab9", "$9abc")),
    ("password:\t{}", "hunter2"),
    ("token: str = '{}'", "abcd1234"),
    ("api_key=SecretStr('{}')", "abc123"),
    ("os.environ.setdefault('DB_PASSWORD', '{}')", "hunter2"),
    ("%env DB_PASSWORD {}", "hunter2"),
    ("export TORCH_NCCL_ENCRYPTION_PSK={}", "hunter2"),
    ("aws configure set aws_secret_access_key {}", "abc/123"),
    ("- name: DB_PASSWORD\n  value: {}", "hunter2"),
    ("machine h login me password {}", "hunter2"),
    ("get(url, auth=('me', '{}'))", "hunter2"),
    ("curl --user me:{} h", "hunter2"),
    ("mysql -u me -p{}", "hunter2"),
    *((form, BODY) for form in ("db_pass={}", "openai_key='{}'", "│ api_key │ {} │", "('HF_TOKEN', '{}')")),
    *((form, BODY) for form in ("Incorrect API key provided: {}", "<th>HF_TOKEN</th>\n <td>{}</td>", "Pwd={};")),
    *((f"{home}{{}}/x", "adalove") for home in ("/home/users/", "/global/homes/a/", "/home1/08123/", "/home/CORP/")),
    *((f"{home}{{}}/x", "adalove") for home in ("/fsx/home-", "/data/user/", "/u/", "~")),
    ("/home/{0}/x USER={0} {0}@node1 /scratch/{0}_runs", "adalove"),
    *((form, "minioadmin") for form in ("[('A', '1'), ('MINIO_SECRET_KEY', '{}')]", '["DB_PASSWORD",\n "{}"]')),
    *((form, "minioadmin") for form in ("│ MINIO_SECRET_KEY │ {} │", "DB_PASSWORD    {}", "<password>{}</password>")),
    ("<name>fs.s3a.secret.key</name>\n<value>{}</value>", "minioadmin"),
    ('{{"Name": "DB_PASSWORD", "Value": "{}"}}', "hunter2"),
    *((f"secret_key: {mark}\n  {{}}\nbucket: b", "s3cr3t") for mark in (">-", "|", "|2+ # ours", "")),
    ("- name: DB_PASSWORD\n  value: >-\n    {}\n- name: A", "hunter2"),
    ("[rank0]:   secret_key: >-\n[rank0]:     {}\n[rank0]:   bucket: b", "hunter2"),
    ("INFO config secret_key: >-\n  {}\nINFO next", "hunter2"),
    ("AWS Secret Access Key [None]: {}\nDefault region name [None]: eu", "wJalr/K7MDENG"),
    ("AWS Access Key ID [****************ABCD]: {}", "minioadmin"),
    ("wandb: Paste an API key from your profile and hit enter, or press ctrl+c to quit: {}", HEX),
    ("wandb: Paste an API key from your profile and hit enter, or press ctrl+c to quit:\n {}\n", HEX),
    ("Enter your token (input will not be visible): {}", "abc123"),
    ("Password for 'https://me@example': {}", "hunter2"),
    ("[sudo] password for root: {}", "hunter2"),
]
INNOCENT = [
    "/scratch/user/jobs/1/x /user/project/y /home/user/chemprop/z: 3 jobs of chemprop",
    "CUDA_HOME=/opt/toolkit HF_HOME=/srv/hub HOME=/root USER: Describe the image\nUSER: Hello",
    "['HF_TOKEN', 'WANDB_API_KEY'] ('token', 'label', 'position') getenv('HF_TOKEN', '') password=''",
    "credentials:\n  region: eu\n  profile: dev\ntokens (k): 512\nEnter the number of tokens: 512",
    "AWS Secret Access Key [None]: \nDefault region name [None]: eu\nPaste an API key and hit enter: ········",
    "--tokenizer gpt2 --max_tokens 512 --num_tokens=7 tokens_per_s: 9000 pad_token=<pad> eos_token='</s>'",
    "hub_token=None use_auth_token=True HF_TOKEN=$HF_TOKEN TOKENIZERS_PARALLELISM=false HF_TOKEN_PATH=/run/t",
    "store_based_barrier_key:1 KeyError: 'weight' PWD=/srv hf_hub_download hf_quantizer",
    f"commit {HEX} at https://example.org/a?page=2 git@example.org:a/b.git",
    "[Rank 0] WorkNCCL(SeqNum=7, OpType=ALLGATHER) /dev/shm/nccl-Ab12Cd tcp://10.0.0.1:29500 task-specific-parameters",
    "/home/dev/a.py /dev/shm /home/torch/b.py site-packages/torch/nn /home/data --data-dir",
    "secret: not found. credentials: please log in. MAX_TOKEN_LEN=512 ms/token=12.345678 next_token=tensor([1])",
    f"state_key=model.layers.10.self_attn cache_key={HEX} token AutoModelForCausalLM PWD=/srv/a1b2c3d4e5f6",
    "/home/u/main.py /home/u/.cache/x /home/user/.triton/y",
    "http://h:8080/pkg@1.2 docker://ubuntu:22.04@sha256:ab tcp://node1:29500",
]


@pytest.mark.parametrize(("form", "secret"), SECRETS)
def test_a_secret_goes_and_is_counted(form, secret):
    clean, removed = redacted(form.format(secret))
    assert secret not in clean
    assert sum(removed.values()) == 1, (clean, removed)
    assert redacted(clean) == (clean, {})


@pytest.mark.parametrize("line", INNOCENT)
def test_evidence_stays_readable(line):
    assert redacted(line) == (line, {})


@pytest.mark.parametrize(
    ("form", "kept"),
    [
        ("DB_PASSWORD={}\nnext line", "\nnext line"),
        ("password: {}", ""),
        ("train.py --password {} --lr 1", " --lr 1"),
        ("+ export 'DB_PASSWORD={}'", "'"),
        ("DB_PASSWORD={} python train.py", " python train.py"),
        ("db(password={}, port=5)", ", port=5)"),
        ("sshpass -p '{}' ssh", "' ssh"),
        ('"password": "a\\"{}", "port": 5', '", "port": 5'),
        ("secret_key: |\n  {0}\n\n  {0}\nbucket: b", "\nbucket: b"),
    ],
)
def test_every_word_of_a_password_goes(form, kept):
    clean, removed = redacted(form.format("correct horse b4ttery staple"))
    assert not {"correct", "horse", "b4ttery", "staple"} & set(re.findall(r"\w+", clean))
    assert clean.endswith("[REDACTED]" + kept) and sum(removed.values()) <= 1


@pytest.mark.parametrize("wrap", ["\n", " │\n│ ", "\\\n  ", '"\n    "', "</span>\n<span style='x'>"])
@pytest.mark.parametrize(
    ("before", "token"),
    [
        ("with ", f"hf_{BODY}"),
        ("", f"ghp_{BODY}ab"),
        ("wandb login ", HEX),
        ("AWS_SECRET_ACCESS_KEY=", f"{BODY}/+xQ7z"),
    ],
)
def test_both_halves_of_a_wrapped_token_go(before, token, wrap):
    for cut in range(1, len(token)):
        clean = redacted(f"{before}{token[:cut]}{wrap}{token[cut:]}\nTraceback (most")[0]
        assert clean == f"{before}[REDACTED]{wrap}[REDACTED]\nTraceback (most", cut


@pytest.mark.parametrize(
    "naming",
    [
        "/home/adal/x",
        "USER=adal",
        "HOME=/gpfs/lab/adal",
        "{'LOGNAME': 'adal'}",
        "('USER', 'adal')",
        'declare -x HOME="/nfs/adal/"',
        "UserId=adal(1001)",
        "(env) adal@login1:~/x$ ls",
        "/tmp/torchinductor_adal/x.py",
        "wandb: Currently logged in as: adal (lab)",
    ],
)
def test_a_user_name_goes_wherever_it_recurs(naming):
    uses = "--wandb_entity {0} sft_{0} {0}-run2 /scratch/{0} {0}/model {0}.log %2F{0} {1}'s sft{1} adalora"
    clean, removed = redacted([naming, uses.format("adal", "Adal")])
    assert (clean[1], removed) == (uses.format("USER", "USER"), {"user name": 1})
    assert "adal" not in clean[0]


def test_pairs_and_variables_in_data():
    data = [
        ["MINIO_SECRET_KEY", "minioadmin"],
        {"name": "DB_PASSWORD", "value": "pw"},
        {"USER": "adal"},
        "adal minioadmin",
    ]
    gone = "[REDACTED]"
    assert redacted(data)[0] == [
        ["MINIO_SECRET_KEY", gone],
        {"name": "DB_PASSWORD", "value": gone},
        {"USER": "USER"},
        f"USER {gone}",
    ]


@pytest.mark.parametrize(
    "form",
    [
        "NCCL WARN NET/IB : Got completion from peer {}<50000> with error 12",
        "Connection closed by remote peer {}<50000>",
        "pdsh@{}: localhost: ssh exited with exit code 1",
        "pdsh@localhost: {}: ssh exited with exit code 1",
        "WORLD INFO DICT: {{'localhost': [0, 1], '{}': [0, 1]}}",
        "global_rank_mapping=defaultdict(<class 'list'>, {{'{}': [0, 1]}})",
        "Running on the following workers: localhost,{}",
        "cmd = pdsh -S -f 1024 -w {},localhost export",
        "{} slots=8",
        "slurmstepd-{}: error",
        "Mar 01 10:00:00 {} python[812]: step 1",
        "*** JOB 7 STEPD TERMINATED ON {} AT 2026-03-03T14:25:54",
        "SLURM_JOB_NODELIST={}",
        "--master_addr {} --master_port 1",
        "ssh: connect to host {} port 22",
        "#  Rank  0 Group  0 Pid 7 on {} device  0",
    ],
)
@pytest.mark.parametrize("host", ["zeus", "dgx-a7"])
def test_a_host_is_recognised(form, host):
    assert redacted(form.format(host), alias_hosts=True) == (form.format("host-1"), {"host": 1})
    assert redacted(form.format(host))[0] == form.format(host)


def test_a_pod_in_sterns_prefix_is_a_host():
    assert redacted("bert-worker-7 pytorch step 1", alias_hosts=True)[0] == "host-1 pytorch step 1"


def test_world_info_is_encoded_again_with_aliases():
    def flag(*hosts):
        return "--world_info=" + base64.urlsafe_b64encode(json.dumps({h: [0] for h in hosts}).encode()).decode()

    clean = redacted([flag("zeus", "dgx-a7", "10.0.0.7"), "zeus died"], alias_hosts=True)[0]
    assert clean == [flag("host-2", "host-1", "address-1"), "host-2 died"]
    assert redacted(clean, alias_hosts=True)[0] == clean
    assert redacted(flag("zeus", "dgx-a7")[:-9], alias_hosts=True)[0] == "--world_info=[REDACTED]"


@pytest.mark.parametrize("given", ["log", "archive", "stdin", "saved diagnosis"])
def test_a_postmortem_learns_from_lines_that_it_does_not_quote(given, tmp_path):
    top = "USER=adal\nDB_PASSWORD=swordfish\nsecret_key: >-\n  t0ps3cret\nWORLD INFO DICT: {'zeus': [0]}\n"
    log = top + steps(30_000) + traceback("ValueError: sft_adal on zeus refused swordfish and t0ps3cret")
    path = tmp_path / "job.log"
    path.write_text(log)
    if given == "archive":
        path = shutil.make_archive(tmp_path / "logs", "gztar", tmp_path, "job.log")
    elif given == "saved diagnosis":
        (tmp_path / "saved.json").write_text(faultbook.triage(path).to_json())
        path = tmp_path / "saved.json"
    if given == "stdin":
        cli("postmortem", "-", "-o", tmp_path / "out.json", "--alias-hosts", input=log)
    else:
        faultbook.postmortem(path, out=tmp_path / "out.json", alias_hosts=True)
    report = faultbook.load(tmp_path / "out.json")
    assert report.diagnosis.findings[0].summary == "ValueError: sft_USER on host-1 refused [REDACTED] and [REDACTED]"
    assert "at hand" not in " ".join(report.not_measured)


def test_a_postmortem_says_when_its_log_was_not_at_hand(tmp_path):
    (tmp_path / "saved.json").write_text(faultbook.triage(text=traceback("KeyError: 1")).to_json())
    assert "Only the quoted lines of <text>" in faultbook.postmortem(tmp_path / "saved.json").not_measured[-1]


def test_a_value_named_once_goes_everywhere():
    data = {
        "command": ["train.py", "--hub-token", "s3cr3t-v4lue"],
        "env": {"MY_PASSWORD": "pw"},
        "log": "is s3cr3t-v4lue",
    }
    gone = "[REDACTED]"
    assert redacted(data)[0] == {
        "command": ["train.py", "--hub-token", gone],
        "env": {"MY_PASSWORD": gone},
        "log": f"is {gone}",
    }


def test_a_secret_that_an_excerpt_cut_goes_where_the_whole_is_known():
    lines = [f"--password {BODY}", f"bad {BODY[:11]} (job.log:3)", f"{BODY[-11:]} is bad"]
    assert redacted(lines)[0] == ["--password [REDACTED]", "bad [REDACTED] (job.log:3)", "[REDACTED] is bad"]


def test_a_secret_of_our_own_environment_goes_where_it_stands_bare(monkeypatch):
    monkeypatch.setenv("MY_PASSWORD", "s3cr3t v4lue")
    monkeypatch.setenv("UNSEEN_PASSWORD", "an0ther-one")
    assert redacted("bad: s3cr3t v4lue, s3cr3t%20v4lue") == ("bad: [REDACTED], [REDACTED]", {"named secret": 1})


def test_a_short_flag_is_a_password_only_for_a_program_that_takes_one():
    commands = [["docker", "login", "-p", "pw"], ["srun", "-p", "gpu"]]
    assert redacted(commands)[0] == [["docker", "login", "-p", "[REDACTED]"], ["srun", "-p", "gpu"]]


def test_a_user_name_leaves_a_flag_alone():
    assert redacted("/home/max/a.py --max-steps 3")[0] == "/home/USER/a.py --max-steps 3"


def test_every_spelling_of_a_host_gets_its_alias_and_none_is_given_twice():
    data = {
        "host": "node07",
        "text": "NODE07 node07.corp.example.com node[07-09] ip-10-1-2-3 host-2 args[0] node07.log",
    }
    assert redacted(data, alias_hosts=True) == (
        {"host": "host-3", "text": "host-3 host-3 host-[3-5] host-1 host-2 args[0] host-3.log"},
        {"host": 4},
    )


def test_a_host_that_is_a_plain_word_goes_from_keys_too():
    data = {"hosts": ["gpu", "zeus"], "ahead_s": {"zeus": 1, "gpu": 2}, "ours": {"gpu": 0, "free": 1}}
    clean = redacted(data, alias_hosts=True)[0]
    assert (clean["ahead_s"], clean["ours"]) == ({"host-2": 1, "host-1": 2}, {"gpu": 0, "free": 1})


def test_aliases_are_stable_and_leave_our_words_alone():
    summary = "node10:7:9 [0] at 10.1.2.3:29500, fe80::1a, 127.0.0.1, node2.example.org, cublas==12.1.3.1, gpu.hardware"
    checks = [
        Check(id="gpu.ecc", host="gpu", status="pass", summary=summary),
        Check(id="shm.capacity", host="node2.example.org", status="pass", summary="node2.log", measured={"node2": 1}),
    ]
    (first, second), removed = redacted(checks, alias_hosts=True)
    assert (first.id, first.host, second.host, second.summary) == ("gpu.ecc", "host-1", "host-2", "host-2.log")
    assert (
        first.summary
        == "host-3:7:9 [0] at address-1:29500, address-2, 127.0.0.1, host-2, cublas==12.1.3.1, gpu.hardware"
    )
    assert (second.measured, removed) == ({"host-2": 1}, {"address": 2, "host": 3})


@pytest.fixture
def used(tmp_path):
    token, image = f"hf_{BODY}", f"iVBOR/hf/AKIA{'A' * 16}\n"
    shown = (
        html.render([blocks.Text("['--password', 'pa$$w0rd&x']")]) + f'<img src="data:image/png;base64,{image[:-1]}">'
    )
    outputs = [
        v4.new_output("stream", text=f"10%\r20%\r{token}\r\n"),
        v4.new_output("display_data", {"text/html": shown, "image/png": image}),
        v4.new_output(
            "display_data", {"application/vnd.jupyter.widget-view+json": {"model_id": "m"}, "text/plain": "w"}
        ),
        v4.new_output("error", ename="E", evalue=token, traceback=["\x1b[31m/home/adalove/a.py"]),
    ]
    cells = [v4.new_code_cell(f"login('{token}')", outputs=outputs), v4.new_markdown_cell("Mine")]
    nbformat.write(v4.new_notebook(cells=cells, metadata={"widgets": {"state": "pasted log"}}), tmp_path / "used.ipynb")
    return tmp_path / "used.ipynb", image


def test_a_used_notebook_loses_secrets_and_widgets_and_keeps_images(used, tmp_path):
    path, image = used
    before = path.read_text()
    done = cli("redact", path, "-o", tmp_path / "shared.ipynb")
    assert (done.returncode, "images are not scrubbed" in done.stderr, path.read_text()) == (0, True, before)
    text = (tmp_path / "shared.ipynb").read_text()
    assert not [word for word in (BODY, "w0rd", "adalove", "pasted log", "model_id") if word in text]
    shared = nbformat.reads(text, 4)
    nbformat.validate(shared)
    assert shared.cells[0].outputs[1].data["image/png"] == image
    assert image[:-1] in shared.cells[0].outputs[1].data["text/html"]
    assert shared.cells[0].outputs[0].text == "10%\r20%\r[REDACTED]\r\n"
    assert shared.cells[1].source == "Mine"


def test_a_large_notebook_shows_progress_and_a_token_may_span_two_outputs(tmp_path):
    outputs = [v4.new_output("stream", text=text) for text in (steps(60_000) + f"hf_{BODY[:5]}", f"{BODY[5:]}\n")]
    nbformat.write(v4.new_notebook(cells=[v4.new_code_cell(outputs=outputs)]), tmp_path / "used.ipynb")
    said = []
    assert faultbook.redact(tmp_path / "used.ipynb", tmp_path / "out.ipynb", progress=said.append)
    assert said[0].startswith("Redacting") and BODY[5:] not in (tmp_path / "out.ipynb").read_text()


def test_redact_refuses_what_is_no_notebook_and_a_file_that_exists(used, tmp_path):
    (tmp_path / "other.json").write_text(json.dumps({"a": 1}))
    assert_refused(cli("redact", tmp_path / "other.json", "-o", tmp_path / "x.ipynb"), "not a notebook")
    with pytest.raises(faultbook.FaultbookError, match="exists"):
        faultbook.redact(used[0], used[0])


@pytest.mark.parametrize(
    "line",
    [
        "/home/site/z/zebra07/run",
        "echo zebra07pw | docker login -u ci --password-stdin",
        'wandb.login(key="zebra07abcdefg")',
        "srun: error: Node failure on zebra07",
        "srun: error: Nodes zebra[07-08] are still not ready",
        "sbatch --exclude=zebra07 job.sh",
        "Mar  1 10:00:00 zebra07 kernel: NVRM: Xid",
    ],
)
def test_a_name_or_secret_in_a_command_or_a_schedulers_line_goes(line):
    assert "zebra" not in redacted(line, alias_hosts=True)[0]
