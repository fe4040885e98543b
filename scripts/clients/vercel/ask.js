// Runs one task of test_vercel.py, and prints its result as JSON.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [url, name, provider, manner, task] = process.argv.slice(2);
const create = { openai: createOpenAI, anthropic: createAnthropic }[provider];
const asked = [];

const tasks = {
  object: {
    prompt: "What is the capital of France?",
    output: Output.object({ schema: z.object({ city: z.enum(["Lima", "Paris", "Tokyo"]) }) }),
  },
  loop: {
    prompt: "What is the temperature in Lima?",
    stopWhen: stepCountIs(3),
    tools: {
      get_temperature: tool({
        description: "Returns the temperature in a city.",
        inputSchema: z.object({ city: z.string() }),
        execute: ({ city }) => {
          asked.push(city);
          return "17 degrees Celsius";
        },
      }),
    },
  },
};

const result = await { whole: generateText, streamed: streamText }[manner]({
  model: create({ baseURL: `${url}/v1` })(name),
  telemetry: { isEnabled: false },
  // A stream would otherwise only log an event that the SDK cannot read.
  onError: () => (process.exitCode = 1),
  ...tasks[task],
});
console.log(JSON.stringify({ output: await result.output, finishReason: await result.finishReason, asked }));
