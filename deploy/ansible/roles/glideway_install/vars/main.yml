---
# pip takes the extra from the source that is named with it. The client's role asks for it too, as it
# may share the installation with a server.
glideway_install_packages: >-
  {{ [glideway_install_source]
     + (['glideway[postgres]'] if 'database' in glideway_server_settings | default({}) else []) }}
