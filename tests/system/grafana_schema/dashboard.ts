// Grafana's dashboard type as JSON spells it, with each panel's options tied to its type.
import type { Dashboard, DataQuery, FieldConfig, Panel } from "@grafana/schema";
import type * as stat from "@grafana/schema/dist/esm/raw/composable/stat/panelcfg/x/StatPanelCfg_types.gen";
import type * as timeseries from "@grafana/schema/dist/esm/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen";

// JSON holds the values of an enum, not its members.
type Json<T> = T extends string ? `${T}` : T extends object ? { [K in keyof T]: Json<T[K]> } : T;

// The package leaves these two untyped.
type GraphiteQuery = DataQuery & { target: string; textEditor: boolean };
type DataLink = { title: string; url: string };

type PanelOf<Type, Options, Custom> = Omit<Panel, "type" | "options" | "fieldConfig" | "targets"> & {
  type: Type;
  options: Options;
  targets: GraphiteQuery[];
  fieldConfig: Omit<NonNullable<Panel["fieldConfig"]>, "defaults"> & {
    defaults: Omit<FieldConfig, "custom" | "links"> & { custom?: Custom; links?: DataLink[] };
  };
};

export type DashboardJson = Json<
  Omit<Dashboard, "panels"> & {
    panels: (PanelOf<"stat", stat.Options, never> | PanelOf<"timeseries", timeseries.Options, timeseries.FieldConfig>)[];
  }
>;
