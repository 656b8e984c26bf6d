import re

from hypothesis import given
from hypothesis import strategies as st

from glideway.server.sinks.influxdb.line_protocol import line


def test_a_line_has_its_separators_escaped_and_no_unknown_values():
    tags = {"z": "a b,c=d\ne", "empty": "", "path": "C:\\dir\\"}
    fields = {"n": 3, "ok": True, "text": 'a "b" \\', "none": None, "nan": float("nan")}
    assert line("my jobs", tags, fields, 1.5) == (
        r"my\ jobs,path=C:\dir\x5c,z=a\ b\,c\=d\ne "
        r'n=3,ok=true,text="a \"b\" \\" 1500000000'
    )
    assert line("jobs", tags, {"none": None}, 1) is None


@given(st.text(' ,="\\\n\ra', min_size=1) | st.text(min_size=1))
def test_no_text_adds_a_line_a_tag_or_a_field(text):
    written = line("m", {"t": text}, {"f": text}, 1)
    tag, field = r"(?:[^\\ ,=]|\\[ ,=]|\\+[^\\ ,=])+", r'(?:[^"\\]|\\["\\])*'
    assert re.fullmatch(rf'm,t={tag} f="{field}" 1000000000', written)
    assert len(written.splitlines()) == 1
