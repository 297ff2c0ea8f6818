"""Made-up histories, their sites, and a browser to read those with."""

import html
import json
import re
from xml.etree import ElementTree

from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from kernelzoo_bench.cli.main import main
from validation.histories import MadeUp

from ..toys import wait_until

NORM = {"bench_norm.Norm": {"rows": [1, 64]}}
ATOM = "{http://www.w3.org/2005/Atom}"


def made_up(root, count, suites=NORM, **config):
    return MadeUp(root, suites).commit([f"Change {n}" for n in range(count)], **config)


def slower_from(first, factor=1.14, until=10**9):
    return lambda number, case: factor if first <= number < until else 1


def read_data(script):
    """Return a data file's key and contents."""
    key, (texts, keys, body), _ = json.loads(script.read_text().partition("(...")[2][:-3])

    def unpack(value):
        if isinstance(value, dict):
            ((number, values),) = value.items()
            return dict(zip(keys[int(number)], map(unpack, values), strict=True))
        if isinstance(value, list):
            return [*map(unpack, value)]
        return texts[int(value)] if isinstance(value, str) else value

    return key, unpack(body)


class Site:
    def __init__(self, root, *arguments):
        self.path = root / "html"
        config = [] if arguments else ["--config", str(root / "asv.conf.json")]
        assert main(["site", *config, *map(str, arguments), "--out", str(self.path)]) == 0

    @classmethod
    def at(cls, path):
        """One that is already built."""
        site = cls.__new__(cls)
        site.path = path
        return site

    def text(self, page="index.html"):
        source = (self.path / page).read_text()
        return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", source)).split())

    @property
    def verdict(self):
        return re.search("<h1>(.*)</h1>", (self.path / "index.html").read_text())[1]

    def feed(self, field="content"):
        entries = ElementTree.parse(self.path / "regressions.xml").findall(f"{ATOM}entry")
        return [entry.find(f"{ATOM}{field}").text for entry in entries]

    def json(self, name):
        return json.loads((self.path / name).read_text())

    def files(self):
        return {p: p.read_bytes() for p in self.path.rglob("*") if p.is_file()}

    def url(self, page="index.html"):
        return f"{self.path.as_uri()}/{page}"


class Browser:
    def __init__(self, driver):
        self.driver, self.run, self.open = driver, driver.execute_script, driver.get

    def emulate(self, width=1280, scheme="light", scripts=True):
        metrics = {"width": width, "height": 1000, "deviceScaleFactor": 1, "mobile": False}
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
        self.driver.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": not scripts})

    def errors(self):
        return [e["message"] for e in self.driver.get_log("browser") if e["level"] == "SEVERE"]

    def all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def one(self, selector):
        wait_until(lambda: self.all(selector), 30)
        return self.all(selector)[0]

    def follow(self, text):
        self.driver.find_element(By.PARTIAL_LINK_TEXT, text).click()

    def choose(self, name, text):
        Select(self.one(f"select[name={name}]")).select_by_visible_text(text)

    def shows(self, text, selector="main"):
        script = "return document.querySelector(arguments[0])?.innerText ?? ''"
        wait_until(lambda: text in self.run(script, selector), 30)
        return self.run(script, selector)

    def traces(self, chart):
        self.one(f"#{chart} .main-svg")
        found = self.run("return document.querySelector(arguments[0]).data", f"#{chart} > div")
        return {trace.get("name"): trace for trace in found}
