"""Google ADK's `to_a2a`: as it comes at `/plain`, and set to stream its model at `/streaming`."""

from urllib.parse import urlsplit

from common import job, serve, work
from google.adk.a2a.converters.request_converter import convert_a2a_request_to_agent_run_request
from google.adk.a2a.executor.a2a_agent_executor import A2aAgentExecutor
from google.adk.a2a.executor.config import A2aAgentExecutorConfig
from google.adk.a2a.utils.agent_to_a2a import to_a2a
from google.adk.agents import LlmAgent
from google.adk.agents.run_config import StreamingMode
from google.adk.models import BaseLlm, LlmResponse
from google.genai.types import ModelContent


class Scripted(BaseLlm):
    async def generate_content_async(self, llm_request, stream=False):
        name, units, _ = job(llm_request.contents[-1].parts[0].text)
        whole = ""
        for unit in range(1, units + 1):
            chunk = await work(name, unit, llm_request.config.system_instruction.split()[0])
            whole += chunk
            if stream:
                yield LlmResponse(content=ModelContent(chunk), partial=True)
        yield LlmResponse(content=ModelContent(whole))


def streamed(*request):
    run = convert_a2a_request_to_agent_run_request(*request)
    run.run_config.streaming_mode = StreamingMode.SSE
    return run


def streaming(runner):
    config = A2aAgentExecutorConfig(request_converter=streamed)
    return A2aAgentExecutor(runner=runner, config=config)


def app(url):
    # A model is not told its session, so the instruction names it.
    agent = LlmAgent(
        name="counter", model=Scripted(model="scripted"), instruction=lambda run: run.session.id
    )
    address = {"host": "127.0.0.1", "port": urlsplit(url).port}
    other = to_a2a(agent, rpc_path="streaming", agent_executor_factory=streaming, **address)

    def with_the_other(plain):
        plain.mount("", other)
        return other.router.lifespan_context(other)

    return to_a2a(agent, rpc_path="plain", lifespan=with_the_other, **address)


serve(app)
