import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: ["**/preact*.js"] },
  js.configs.recommended,
  { languageOptions: { globals: globals.browser }, rules: { "no-shadow": "error", "prefer-const": "error" } },
];
