"""A JupyterHub with the page's configuration, and its user: hub.py GIB...

For each size the user fills in the form, runs `train` in two kernels, and stops the server.
"""

import getpass
import json
import os
import re
import subprocess
import sys
import time

import requests
import websocket
from jupyterhub.proxy import Proxy
from jupyterhub.utils import random_port

USER = getpass.getuser()


class NoProxy(Proxy):
    """The user goes straight to the hub and to the server."""

    should_start = False

    async def add_route(self, routespec, target, data):
        pass

    async def delete_route(self, routespec):
        pass

    async def get_all_routes(self):
        return {}


def configure(c):
    """What any site sets: who may log in, and how to reach Slurm and the nodes."""
    c.JupyterHub.proxy_class = NoProxy
    c.JupyterHub.hub_bind_url = os.environ["HUB"]
    c.JupyterHub.authenticator_class = "dummy"
    c.JupyterHub.api_tokens = {os.environ["TOKEN"]: USER}
    c.Authenticator.admin_users = {USER}
    c.Spawner.environment = {"PATH": os.environ["PATH"], "JUPYTER_RUNTIME_DIR": os.getcwd()}
    c.Spawner.http_timeout = 240
    c.Spawner.pre_spawn_hook = lambda spawner: setattr(spawner, "req_homedir", os.getcwd())
    c.SlurmSpawner.exec_prefix = ""
    c.SlurmSpawner.state_exechost_exp = "127.0.0.1"


def wait_for(condition):
    deadline = time.monotonic() + 240
    while True:
        try:
            if value := condition():
                return value
        except requests.ConnectionError:
            pass
        assert time.monotonic() < deadline
        time.sleep(0.2)


def train_in_kernels(api, server):
    sockets = []
    for _ in range(2):
        kernel = api.post(f"{server}api/kernels").json()["id"]
        address = f"{server.replace('http', 'ws', 1)}api/kernels/{kernel}/channels"
        sockets.append(websocket.create_connection(address, 240, header=dict(api.headers)))
    header = {"msg_type": "execute_request", "msg_id": "1", "session": "1", "version": "5.3"}
    content = {"code": "from train import train; train()", "silent": False}
    request = {"channel": "shell", "header": header, "parent_header": {}, "metadata": {}, "content": content}
    for socket in sockets:
        socket.send(json.dumps(request))
    for socket in sockets:
        while (reply := json.loads(socket.recv()))["msg_type"] != "execute_reply":
            pass
        print(reply["content"]["status"])


def use(hub, token, sizes):
    browser, api = requests.Session(), requests.Session()
    api.headers = {"Authorization": f"token {token}"}
    wait_for(lambda: browser.get(f"{hub}/hub/login").ok)
    login = {"username": USER, "password": "", "_xsrf": browser.cookies["_xsrf"]}
    browser.post(f"{hub}/hub/login", login, allow_redirects=False)

    def servers():
        return api.get(f"{hub}/hub/api/users/{USER}").json()["servers"]

    for size in sizes:
        (field,) = re.findall(r'name="(\w+)" type="number"', browser.get(f"{hub}/hub/spawn").text)
        form = {field: size, "_xsrf": browser.cookies["_xsrf"]}
        assert browser.post(f"{hub}/hub/spawn", form, allow_redirects=False).status_code == 302
        wait_for(lambda: servers()[""]["ready"])
        with open("hub.log") as log:
            port = re.findall(r"started at 127.0.0.1:(\d+)", log.read())[-1]
        train_in_kernels(api, f"http://127.0.0.1:{port}/user/{USER}/")
        api.delete(f"{hub}/hub/api/users/{USER}/server")
        wait_for(lambda: not servers())


if __name__ == "__main__":
    os.environ.update(HUB=f"http://127.0.0.1:{random_port()}", TOKEN=os.urandom(16).hex())
    with open("jupyterhub_config.py", "a") as config, open("hub.log", "w") as log:
        print("import hub; hub.configure(c)", file=config, flush=True)
        daemon = subprocess.Popen([sys.executable, "-m", "jupyterhub"], stdout=log, stderr=log)
    try:
        use(os.environ["HUB"], os.environ["TOKEN"], sys.argv[1:])
    finally:
        daemon.kill()
