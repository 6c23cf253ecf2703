"""What the gate masks, and what it leaves readable."""

import string
from copy import deepcopy
from dataclasses import dataclass
from typing import NamedTuple

import pytest

from lightning_prof._secrets import masked, masked_arguments, masked_config, masked_source, masked_text
from lightning_prof.report.requests import Answer, Process
from tests.masking.keys import HEX, LETTERS_AND_DIGITS, drawn, leaks

PASSWORD = "hunter22"  # its form does not give it away
KEY = drawn(14, HEX)  # too short to be known without a name

# In each, § stands for the secret.
NAMED = [
    "Namespace(lr=0.1, api_key='§', epochs=3)",
    "{'db': {'password': '§'}, 'port': 5432}",
    '{"accessToken":"§","expires":3600}',
    r'{"body": "{\"client_secret\": \"§\"}"}',
    "Config(token=§, retries=3)",
    "token: §",
    "password = §",
    "password=x(§",
    "password = b'§'",
    "password='correct horse §'",
    "password=a&§ was refused",
    "api_key=SecretStr('§')",
    "export HF_TOKEN=§ && python train.py",
    "PGPASSWORD=§ psql",
    "Command '['curl', '-s', '--token', '§']' returned non-zero exit status 1.",
    "upload --verbose --api-key § --retries 3",
    "upload --hub.token='§'",
    "curl -u me:§ example",
    "docker login -u me -p § registry",
    "Authorization: Bearer §",
    "authorization: Basic §\nAccept: text/plain",
    "{'Authorization': 'Token §'}",
    "[('X-Api-Key', '§')]",
    "X-Auth-Token: §",
    "sent Bearer § to the server",
    "Cookie: theme=dark; visitor=§\nAccept: text/plain",
    "postgresql://me:§@db.example:5432/runs",
    "redis://:§@cache.example",
    "s3://me:a/b@§@bucket/data",
    "git+https://§@git.example/team/data.git",
    "https://§:@git.example",
    "https://proxy.example/?next=https://me:§@inner.example/",
    "https://bucket.example/a.pt?X-Amz-Expires=60&X-Amz-Signature=§&part=1",
    "https://blob.example/a.pt?sv=2024&sig=§",
    "Max retries exceeded with url: /v1/models?key=§ (Caused by a timeout)",
    "Server=db;Uid=me;Pwd=§;Encrypt=yes",
    "DRIVER=x;UID=me;PWD=§",
    "AccountName=data;AccountKey=§==;EndpointSuffix=example",
    "host=db user=me password=§ dbname=runs",
    "<Password>§</Password>",
    "the password is §",
    "0/1: L['api_key'] == '§'",
    "0/1: L['self'].token == '§'  # train.py:3 in forward",
    "-----BEGIN RSA " + "PRIVATE KEY-----\n§\n-----END RSA PRIVATE KEY-----",
    "-----BEGIN " + "PRIVATE KEY-----\\n§",
]
DOUBTFUL = [
    "0/1: L['key'] == '§'",
    "signature: §",
    "Incorrect API key provided: §.",
    "wandb login §",
    "https://hooks.chat.example/services/T0/B0/§",
    "https://chat.example/api/webhooks/1234/§",
]
LINES = [
    'login("§")',
    'wandb.login(key="§")',
    'server.login("me", "§")',
    'get(url, auth=("me", "§"))',
    'get(url, auth=HTTPBasicAuth("me", "§"))',
    'get(url, headers={"Authorization": "Bearer " + "§"})',
    'password: str = "§"',
    'password = given or "§"',
    'password = """§"""',
    'os.environ["WANDB_API_KEY"] = "§"',
    'os.environ.setdefault("HF_TOKEN", "§")',
    'secret = os.getenv("MINE", "§")',
    'parser.add_argument("--token", default="§")',
    'os.system("upload --password §")',
    'connect("host=db password=§")',
    "step(batch)  # password: §",
    "step(batch)  # don't share: token=§",
]
FORMS = [
    "hf" + "_" + drawn(34, string.ascii_letters),
    "hf" + "_" + drawn(34, string.ascii_lowercase),
    "sk" + "-proj-" + drawn(48),
    "sk" + "-ant-api03-" + drawn(90, LETTERS_AND_DIGITS + "-_"),
    "ghp" + "_" + drawn(36),
    "github" + "_pat_" + drawn(70),
    "glpat" + "-" + drawn(20),
    "AK" + "IA" + drawn(16, string.ascii_uppercase),
    "AI" + "za" + drawn(35),
    "xox" + "b-" + drawn(12, string.digits) + "-" + drawn(24),
    "ey" + "J" + drawn(30) + ".eyJ" + drawn(60) + "." + drawn(43),
    "wandb" + "_v1_" + drawn(77),
    drawn(40, HEX),
    drawn(32),
    drawn(32, string.ascii_lowercase + string.digits),
    drawn(13) + "/" + drawn(12) + "+" + drawn(14),
    drawn(14) + "-" + drawn(15) + "_" + drawn(12),
]
BASE32 = string.ascii_lowercase + "234567"
READABLE = [
    "secret_dim = 128",
    "pw=16, ph=16",
    "Unexpected key ResNet50 in the state",
    'self.log("val/loss", loss)',
    'self.log(key="val/loss", value=loss)',
    'state = weights.get(key="layer1.0.conv1.weight")',
    "generate(ids, max_tokens=512, pad_token='<pad>', eos_token='</s>')",
    "token = tokens[i]",
    "next_token = logits.argmax(-1)",
    'ids = batch["token"].to("cuda")',
    'for name in ("token", "label"):',
    'if token == "the":',
    'model = load("meta-llama/Llama-3.1-8B-Instruct", token=args.token)',
    'login(token=os.environ["HF_TOKEN"])',
    'password = os.getenv("DB_PASSWORD")',
    "def connect(password: str, token: str | None = None):",
    "hf_hub_download(hf_XLMRobertaForSequenceClassification, sk_learn)",
    "class CppMicroGemmAVX512VNNI(Wav2Vec2ForCTC):",
    "/tmp/pytest-of-me/pytest-3/test_secrets_in_a_token0/train.py:12",
    f"/home/me/.cache/huggingface/hub/models--gpt2/snapshots/{drawn(40, HEX)}/config.json",
    f"https://huggingface.co/gpt2/resolve/{drawn(40, HEX)}/config.json",
    f"/tmp/torchinductor_me/ab/c{drawn(51, BASE32)}.py",
    f"call (c{drawn(51, BASE32)}.py:80)",
    f"## Call CompiledFxGraph f{drawn(51, BASE32)} ##",
    f"C:\\Users\\me\\{drawn(32)}\\train.py",
    f"s3://bucket/runs/{drawn(32)}/checkpoints",
    "wandb/offline-run-20260101_120000-x7k2m9qa/files",
    "ssh://git@git.example:22/team/data.git",
    "http://localhost:8080/users/@me",
    "_ZN2at6native29vectorized_elementwise_kernelILi4ENS0_11FillFunctorIfEESt5arrayIPcLm1EEEEviT0_T1_",
    "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64_warpgroupsize1x1x1_execute_segment_k_off_kernel",
    "void cutlass::Kernel2<cutlass_80_tensorop_s16816gemm_bf16_256x128_64x3_tn_align8>(Params)",
    "Cijk_Alik_Bljk_HHS_BH_MT128x128x32_MI32x32x8x1_SN_1LDSB1_APM1",
    "ncclDevKernel_AllReduce_Sum_f32_RING_LL",
    "TheBloke/Mixtral-8x7B-Instruct-v0.1-GPTQ",
    f"checked out commit {drawn(40, HEX)}",
    f"checksum mismatch: expected {drawn(64, HEX)}, got {drawn(64, HEX, seed=1)}",
    "KeyError: 'token'",
    "Unexpected token: else",
    "Invalid password: must be longer",
    "Pass --token to log in, or use Bearer authentication.",
    'Missing key(s) in state_dict: "encoder.layers.0.self_attn.in_proj_weight".',
    "CUDA out of memory. Tried to allocate 20.00 MiB",
    "<Net object at 0x7f3a9c2b1d90>",
    "0/1: L['mode'] == 'train'",
    "0/2: tensor 'L['token']' size mismatch at index 0. expected 2, actual 3",
]


@pytest.mark.parametrize(
    ("template", "secret"), [*((text, PASSWORD) for text in NAMED), *((text, KEY) for text in DOUBTFUL)]
)
def test_a_secret_is_known_by_its_name(template, secret):
    shown = masked_text(template.replace("§", secret))
    assert secret not in shown
    assert masked_text(shown) == shown


@pytest.mark.parametrize("mask", [masked_text, masked_source])
@pytest.mark.parametrize(
    "template",
    [
        'user, password = "me", "§"',
        "OrderedDict([('db_password', '§')])",
        'connect(user="me", pw="§")',
        'password = args.password or "§"',
        "# pw §",
        "'Incorrect API key provided: §.'",
        "'postgresql://me:a@b/§@db.invalid/runs'",
        "'me:§@tcp(db.invalid:3306)/runs'",
        "'password=a;b&§,c'",
    ],
)
def test_a_short_password_beside_a_weak_sign(template, mask):
    assert "summer" not in mask(template.replace("§", "Zq7summer9x"))


def test_only_the_secrets_are_masked():
    text = "Run(token=§, lr=0.1) sent 'Bearer §' to https://me:§@host/a?sig=§&part=1 with --password § --fast"
    assert masked_text(text.replace("§", PASSWORD)) == text.replace("§", "***")


@pytest.mark.parametrize("template", LINES)
def test_a_secret_in_a_line_of_code(template):
    line = template.replace("§", PASSWORD)
    shown = masked_source(line)
    assert PASSWORD not in shown
    assert masked_source(shown) == shown


@pytest.mark.parametrize("secret", FORMS, ids=range(len(FORMS)))
@pytest.mark.parametrize("template", ["§", "refused §.", "f(note='§')", "step()  # §", "'one\\n§'"])
def test_a_secret_is_known_by_its_form(template, secret):
    text = template.replace("§", secret)
    assert not leaks(secret, masked_text(text))
    assert not leaks(secret, masked_source(text))


@pytest.mark.parametrize("text", READABLE)
def test_ordinary_text_stays_readable(text):
    assert (masked_text(text), masked_source(text)) == (text, text)


@pytest.mark.parametrize(
    "line", ["client = Client(api_key=key)", 'print("password: " + given)', 'url = f"{base}?token={token}"']
)
def test_a_variable_is_no_secret(line):
    assert masked_source(line) == line


def test_a_limit_never_leaves_half_of_a_secret():
    secret = drawn(40, HEX)
    text = f"refused {secret} twice"
    for limit in range(len(text) + 1):
        shown = masked_text(text, limit=limit)
        assert len(shown) <= limit
        assert "refused *** twice".startswith(shown)


def test_the_environment_is_read_anew_for_a_text_that_was_seen_before(monkeypatch):
    assert masked_text(f"refused {KEY}") == f"refused {KEY}"
    monkeypatch.setenv("SERVICE_KEY", KEY)
    assert masked_text(f"refused {KEY}") == "refused ***"


def test_a_variable_does_not_take_the_reports_own_words(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "finished")
    monkeypatch.setenv("APPLICATION_CREDENTIALS", "/home/me/cloud")
    texts = ["finished", "/home/me/cloud/train.py"]
    assert masked([*texts, "refused finished"]) == [*texts, "refused ***"]


class Pair(NamedTuple):
    text: str
    number: float


@dataclass(frozen=True)
class Section:
    notes: dict
    source: str = "Client(api_key=key)"


def test_every_string_of_a_structure_is_masked_in_a_copy():
    first, second = drawn(32), drawn(32, seed=1)
    original = Section({first: [Pair(first, 0.5)], second: None, "password": "abc", "token": 3})
    before = deepcopy(original)
    assert masked(original) == Section({"***": [Pair("***", 0.5)], "*** (2)": None, "password": "***", "token": 3})
    assert original == before


def test_ids_and_hashes_are_known_by_their_keys():
    kept = [Answer(drawn(32, HEX)), Process(drawn(32, HEX), 1), {"model.revision": drawn(40, HEX)}]
    assert masked(kept) is kept
    assert masked({"run.note": drawn(40, HEX)}) == {"run.note": "***"}


def test_a_command_line_and_a_config():
    assert masked_arguments(["--use-auth", "--key", KEY, "--key", "loss"]) == [
        *("--use-auth", "--key", "***", "--key", "loss")
    ]
    config = {"command": ["--token", "abc"], "token": "${oc.env:A}", "secret": "${oc.env:A,abc}", "auth": {"me": 1}}
    shown = {"command": ["--token", "***"], "token": "${oc.env:A}", "secret": "***", "auth": "***"}
    assert masked_config(config) == shown
