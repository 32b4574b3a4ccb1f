import asyncio
import json

import agents
import openai
import pytest

agents.set_tracing_disabled(True)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("model", [agents.OpenAIChatCompletionsModel, agents.OpenAIResponsesModel])
def test_an_agent_runs_its_tool_and_answers(server, model, streamed, strict):
    asked = []

    async def forecast(_context, arguments):
        asked.append(json.loads(arguments))
        return json.dumps({"degrees": 4})

    properties = {"city": {"type": "string"}, "days": {"type": "integer"}, "metric": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties}
    tool = agents.FunctionTool("get_weather", "Look up a forecast.", schema, forecast, strict_json_schema=strict)

    async def converse():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
            settings = agents.ModelSettings(temperature=0, max_tokens=200)
            agent = agents.Agent("forecaster", model=model("toy", client), tools=[tool], model_settings=settings)
            question = "What is the weather in Oslo for 3 days?"
            if not streamed:
                return await agents.Runner.run(agent, question)
            result = agents.Runner.run_streamed(agent, question)
            async for _ in result.stream_events():
                pass
            return result

    result = asyncio.run(converse())
    assert asked == [{"city": "Oslo", "days": 3, "metric": True}]
    assert result.final_output == "It is 4 degrees in Oslo."
