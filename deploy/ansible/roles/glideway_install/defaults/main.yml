---
# What pip installs: a wheel's path on the host, or "glideway[amqp] @ git+https://HOST/REPO@TAG".
glideway_install_source: ""
glideway_install_dir: /opt/glideway
glideway_install_python: python3
glideway_install_pip_arguments: ""
