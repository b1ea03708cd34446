from tests.support.guests import sh


def start(client, volumes, target="tiny", **options):
    return client.start(target, volumes=volumes, timeout=0, **options)


def run(client, volume, script):
    """Run a script in a new sandbox that has the volume at /v, and remove that."""
    with start(client, {"/v": volume}) as sandbox:
        return sh(sandbox, script)


def names(client):
    return [volume.name for volume in client.volumes.list()]
