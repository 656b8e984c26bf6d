# An example for TPV, with glideway_tpv.py in Galaxy's environment. See docs/integrations/tpv.md.
global:
  default_inherits: default
  context:
    glideway_server: https://glideway.example.org:11001/jsonrpc
    glideway_token_file: /srv/galaxy/config/glideway.token

tools:
  default:
    abstract: true
    cores: 2
    mem: cores * 3.8
    rank: |
      import glideway_tpv
      glideway_tpv.rank(globals(), server=glideway_server, token_file=glideway_token_file)

# Each id is the name of a site, or of one of the Glideway server's `destinations`.
destinations:
  cedar:
    runner: slurm
    params:
      native_specification: --clusters=cedar --ntasks={cores} --mem={round(mem * 1024)}
  birch:
    runner: slurm
    params:
      native_specification: --clusters=birch --ntasks={cores} --mem={round(mem * 1024)}
