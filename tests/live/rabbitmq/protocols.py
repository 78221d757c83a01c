"""Sends a message and receives it again, with each protocol's usual client: protocols.py HOST USER PASSWORD [CA]."""

import asyncio
import queue
import ssl
import sys
import uuid

import paho.mqtt.client as mqtt
import rstream
import stomp

host, user, password, *authority = sys.argv[1:]
body = uuid.uuid4().hex


def over_mqtt():
    received = queue.Queue()
    client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
    client.username_pw_set(user, password)
    if authority:
        client.tls_set(authority[0])
    client.on_connect = lambda *_: client.subscribe("sensors/a", qos=1)
    client.on_subscribe = lambda *_: client.publish("sensors/a", body, qos=1)
    client.on_message = lambda _client, _data, message: received.put(message.payload.decode())
    client.connect(host, 8883 if authority else 1883)
    client.loop_start()
    return received.get(timeout=20)


def over_stomp():
    received = queue.Queue()

    class Listener(stomp.ConnectionListener):
        def on_message(self, frame):
            received.put(frame.body)

    address = [(host, 61614 if authority else 61613)]
    connection = stomp.Connection12(address, vhost="/")
    if authority:
        connection.set_ssl(address, ca_certs=authority[0])
    connection.set_listener("", Listener())
    connection.connect(user, password, wait=True)
    connection.subscribe(f"/queue/stomp-{body}", id="1", headers={"auto-delete": "true"})
    connection.send(f"/queue/stomp-{body}", body)
    return received.get(timeout=20)


async def over_stream():
    received = asyncio.Queue()
    context = ssl.create_default_context(cafile=authority[0]) if authority else None
    login = dict(host=host, port=5551 if authority else 5552, username=user, password=password, ssl_context=context)
    # Without TLS the client goes on to the pod that the broker names, which a certificate would have to name too.
    login["load_balancer_mode"] = bool(authority)
    async with rstream.Producer(**login) as producer, rstream.Consumer(**login) as consumer:
        await producer.create_stream(body)
        await producer.send_wait(body, body.encode())
        first = rstream.ConsumerOffsetSpecification(rstream.OffsetType.FIRST, None)
        await consumer.subscribe(body, lambda message, _: received.put(message), offset_specification=first)
        return (await received.get()).decode()


assert over_mqtt() == body
assert over_stomp() == body
assert asyncio.run(asyncio.wait_for(over_stream(), 40)) == body
