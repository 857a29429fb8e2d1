from bisect_hooks.engines.server.engine import connect
from tests.hooks.engines.server.loopback import answering

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "template_args": {"enable_thinking": False}}


def behind_a_gateway(request):
    """It lets the OpenAI routes through, and not /tokenize."""
    if request.path == "/v1/models":
        return request.send({"data": [{"id": "tiny", "owned_by": "vllm"}]})
    if request.path != "/v1/chat/completions":
        return request.send({}, 404)
    entry = {"token": "token_id:7", "logprob": -0.5}
    logprobs = {"content": [{**entry, "top_logprobs": [entry]}]}
    return request.send({"choices": [{"message": {"content": "Hi"}, "logprobs": logprobs}]})


def test_a_chat_with_template_arguments_is_answered_where_it_cannot_be_tokenized():
    with answering(behind_a_gateway) as gateway, connect({"url": gateway.url}, 10, 1) as server:
        assert server.tokenize(CHAT) is None
        reply = server.complete(CHAT, 1, cache=False)
    assert (reply.tokens, reply.text, reply.prompt_choices) == ((7,), "Hi", ())
