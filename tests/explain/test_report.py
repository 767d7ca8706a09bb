"""The page of `--report`, in a headless Chromium where there is one. If CHROMIUM names one, it must run."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import shardpass

TESTDATA = Path(__file__).parents[2] / "testdata"
NAMES = ("chromium", "chromium-browser", "google-chrome")
BROWSER = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --window-size=1280,900 --dump-dom""".split()  # noqa: SIM905

# It runs beside the report, which is in a frame, and acts as a reader would.
READER = """
function read(page) {
  const all = (selector) => [...page.querySelectorAll(selector)];
  const rows = () => all("#collectives tbody tr").filter((row) => row.offsetHeight);
  const kinds = () => rows().map((row) => row.cells[0].textContent);
  const bytes = () => rows().map((row) => Number(row.cells[2].dataset.value));
  const seen = {bytes: bytes(), links: [], tags: [...new Set(all("body *").map((each) => each.localName))]};
  seen.text = all("header, .remarks, section").map((each) => each.textContent).join();
  seen.tiles = all(".port td").length;
  seen.lanes = all(".lanes svg").map((lane) => {
    lane.scrollIntoView({block: "center"});
    const box = lane.getBoundingClientRect(), shapes = [...lane.querySelectorAll("path")];
    const tips = [...lane.querySelectorAll("rect")].map((rect) => {
      const own = rect.getBoundingClientRect();
      return {text: rect.textContent, share: own.width / box.width,
              pointed: page.elementFromPoint(own.left + own.width / 2, own.top + own.height / 2) === rect};
    });
    return {left: box.left, width: box.width, tips,
            fills: Object.fromEntries(shapes.map((each) => [each.classList[0], getComputedStyle(each).fill]))};
  });
  seen.overflow = page.documentElement.scrollWidth - page.documentElement.clientWidth;
  page.addEventListener("click", (event) => event.preventDefault());
  for (const link of all("a[href='#output']")) {
    link.click();
    const row = link.closest("tr"), box = page.getElementById("output").getBoundingClientRect();
    const [input, output] = all("mark"), top = output.getBoundingClientRect().top;
    seen.links.push({kind: row.cells[0].textContent, user: row.querySelector(".why b")?.textContent,
                     input: input.textContent, output: output.textContent,
                     visible: box.top <= top && top < box.bottom});
  }
  seen.linesDrawn = all(".listing pre > *").length;
  all("th button")[2].click();
  seen.ascending = bytes();
  all("th button")[0].click();
  seen.kinds = kinds();
  const filter = page.querySelector("input");
  filter.value = "reduce_scatter";
  filter.dispatchEvent(new Event("input"));
  seen.filtered = kinds();
  return seen;
}
"""

EVIL = "</script><img src=x onerror=alert(1)><!--$name'&"
HOSTILE = """
module @"EVIL" {
  sdy.mesh @m = <["EVIL"=4]>
  func.func @main(%a: tensor<8xf32> {sdy.sharding = #sdy.sharding<@m, [{"EVIL"}]>} loc("EVIL"))
      -> (tensor<8xf32> {jax.result_info = "EVIL", sdy.sharding = #sdy.sharding<@m, [{}]>}) {
    %r = stablehlo.custom_call @"EVIL"(%a) : (tensor<8xf32>) -> tensor<8xf32> loc("\\22><img src=x>.py":1:2)
    return %r : tensor<8xf32>
  }
}""".replace("EVIL", EVIL)


def report(source, **options):
    return shardpass.partition(source, **options).explain().html()


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    if BROWSER is None:
        pytest.skip("no Chromium is installed")
    folder = tmp_path_factory.mktemp("report")
    pages = {"train": report(TESTDATA / "train_fsdp.mlir"), "hostile": report(HOSTILE)}
    pages |= {
        "timed": report(TESTDATA / "train_fsdp.mlir", target="h100"),
        "timed_hostile": report(HOSTILE, target="h100"),
    }
    frames = "".join(
        f'<iframe id="{name}" width="1200" height="800" srcdoc="{html.escape(page)}"></iframe>'
        for name, page in pages.items()
    )
    script = f"""{READER}
      onload = () => document.body.replaceChildren(JSON.stringify(Object.fromEntries(
        [...document.querySelectorAll("iframe")].map((frame) => [frame.id, read(frame.contentDocument)]))));"""
    (folder / "reader.html").write_text(f'<!DOCTYPE html><meta charset="utf-8"><script>{script}</script>{frames}')
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [BROWSER, *FLAGS, *as_root, f"--user-data-dir={folder / 'profile'}", (folder / "reader.html").as_uri()]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300)
    answer = re.search(r"<body>(\{.*\})</body>", run.stdout, re.S)
    assert answer, run.stderr
    return json.loads(html.unescape(answer[1]))


def test_the_table_sorts_and_filters(seen):
    page = seen["train"]
    assert len(set(page["bytes"])) > 3
    assert page["bytes"] == sorted(page["bytes"], reverse=True)
    assert page["ascending"] == sorted(page["bytes"])
    assert page["kinds"] == sorted(page["kinds"])
    assert set(page["filtered"]) == {"reduce_scatter"} < set(page["kinds"])


def test_each_link_shows_the_collective_and_the_op_that_needs_it(seen):
    links = seen["train"]["links"]
    assert len(links) == len(shardpass.partition(TESTDATA / "train_fsdp.mlir").explain().collectives)
    assert all(f"stablehlo.{link['kind']}" in link["output"] and link["visible"] for link in links)
    dots = [link for link in links if link["user"] == "stablehlo.dot_general"]
    assert dots
    assert all("stablehlo.dot_general" in link["input"] for link in dots)


def test_the_page_is_drawn_and_holds_only_the_lines_in_view(seen):
    page = seen["train"]
    assert {"svg", "table"} < set(page["tags"])
    assert page["tiles"] > 8
    assert page["overflow"] == 0
    assert 0 < page["linesDrawn"] < 200


def test_the_timeline_has_compute_network_and_memory_on_one_axis(seen):
    page, estimate = seen["timed"], shardpass.partition(TESTDATA / "train_fsdp.mlir", target="h100").estimate
    compute, network, memory = page["lanes"]
    assert len({(lane["left"], lane["width"]) for lane in page["lanes"]}) == 1
    assert {"product", "kernel", "waiting"} == set(compute["fills"])
    assert {"all_gather", "reduce_scatter"} <= set(network["fills"])
    assert "area" in memory["fills"]
    colours = [*compute["fills"].values(), *network["fills"].values()]
    assert len(set(colours)) == len(colours)
    waiting = sum(tip["share"] for tip in compute["tips"] if tip["text"].startswith("waiting"))
    assert waiting == pytest.approx(estimate.exposed_seconds / estimate.seconds, abs=0.02)
    assert network["tips"]
    assert all(tip["pointed"] and " exposed" in tip["text"] for tip in network["tips"])
    assert page["overflow"] == 0
    assert not seen["train"]["lanes"]


def test_with_a_machine_the_table_ranks_by_exposed_time(seen):
    exposed = seen["timed"]["bytes"]  # the third column
    assert exposed == sorted(exposed, reverse=True) == seen["timed"]["ascending"][::-1]
    assert sum(exposed) == pytest.approx(
        shardpass.partition(TESTDATA / "train_fsdp.mlir", target="h100").estimate.exposed_seconds
    )


@pytest.mark.parametrize("name", ["hostile", "timed_hostile"])
def test_names_stay_text(seen, name):
    page = seen[name]
    assert "img" not in page["tags"]
    assert page["text"].count(EVIL) > 5
    assert EVIL in page["links"][0]["input"]


def test_the_page_has_no_markup_from_the_module_and_loads_nothing():
    page = report(HOSTILE)
    assert "<img" not in page
    assert page.count("</script>") == 2
    assert set(re.findall(r'href="(.)', page)) == {"#"}
    assert "default-src 'none'" in page


@pytest.mark.parametrize(
    "type", ["tensor<4xf32>", "tensor<0xi1>", "!stablehlo.token", "tuple<tensor<f32>, tensor<i8>>"]
)
@pytest.mark.parametrize("target", [None, "h100"])
def test_a_program_without_traffic_has_a_page_too(type, target):
    page = report(f"func.func @main(%a: {type}) -> {type} {{ return %a : {type} }}", target=target)
    assert "No device receives anything" in page
    assert "argument 0" in page
